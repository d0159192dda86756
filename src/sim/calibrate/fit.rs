//! Splits measured times into three costs, none of them negative.

/// Enough for terms as alike as a length and its square.
const SWEEPS: usize = 20_000;

/// A time that is the sum of each term times its cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub terms: [f64; 3],
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    pub costs: [f64; 3],
    /// The largest difference between a sample and the fit, as a share of the sample.
    pub worst_error: f64,
}

impl Fit {
    /// Least squares of the relative errors, so that short times count as much as long ones.
    pub fn of(samples: &[Sample]) -> Self {
        let timed = samples.iter().filter(|sample| sample.seconds > 0.0);
        let rows = Vec::from_iter(timed.map(|it| it.terms.map(|term| term / it.seconds)));
        let mut errors = vec![1.0; rows.len()];
        let mut costs = [0.0; 3];
        // Coordinate descent: each cost in turn moves to its best value, given the others.
        for term in (0..3).cycle().take(3 * SWEEPS) {
            let column = || rows.iter().map(|row| row[term]);
            let pull: f64 = column().zip(&errors).map(|(it, error)| it * error).sum();
            let weight: f64 = column().map(|it| it * it).sum();
            let change = (pull / weight.max(f64::MIN_POSITIVE)).max(-costs[term]);
            costs[term] += change;
            for (error, it) in errors.iter_mut().zip(column()) {
                *error -= change * it;
            }
        }
        let worst_error = errors.into_iter().map(f64::abs).fold(0.0, f64::max);
        Self { costs, worst_error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(time: impl Fn(f64) -> f64) -> [Sample; 5] {
        [64.0, 512.0, 4096.0, 16_384.0, 32_768.0].map(|length| Sample {
            terms: [1.0, length, length * length],
            seconds: time(length),
        })
    }

    #[test]
    fn exact_times_give_back_their_costs() {
        let fit = Fit::of(&samples(|n| 0.02 + 7e-5 * n + 6.5e-10 * n * n));
        for (found, real) in fit.costs.into_iter().zip([0.02, 7e-5, 6.5e-10]) {
            assert!((found / real - 1.0).abs() < 1e-3, "{fit:?}");
        }
    }

    #[test]
    fn times_that_bend_the_wrong_way_give_no_negative_cost_and_a_poor_fit() {
        let fit = Fit::of(&samples(f64::sqrt));
        assert!(fit.costs.iter().all(|&cost| cost >= 0.0), "{fit:?}");
        assert!(fit.worst_error > 0.1);
    }
}
