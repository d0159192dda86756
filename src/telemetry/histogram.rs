//! Durations counted in buckets. One set of counts serves both Prometheus and `/stats`.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The upper bounds that Prometheus sees, in microseconds. Each is also one of [`FINE`].
pub const COARSE: &[u64] = &[
    1_000,
    2_500,
    5_000,
    10_000,
    20_000,
    30_000,
    50_000,
    75_000,
    100_000,
    150_000,
    250_000,
    500_000,
    750_000,
    1_000_000,
    1_500_000,
    2_000_000,
    3_000_000,
    5_000_000,
    10_000_000,
    20_000_000,
    30_000_000,
    60_000_000,
    150_000_000,
    300_000_000,
    600_000_000,
];

/// Renard's R40 series, which climbs a decade in steps of about 6% and passes the round numbers.
const DECADE: [u64; 40] = [
    100, 106, 112, 118, 125, 132, 140, 150, 160, 170, 180, 190, 200, 212, 224, 236, 250, 265, 280,
    300, 315, 335, 355, 375, 400, 425, 450, 475, 500, 530, 560, 600, 630, 670, 710, 750, 800, 850,
    900, 950,
];

/// Upper bounds from 100 µs to 950 s, close enough to read percentiles from.
pub const FINE: &[u64] = &{
    let mut bounds = [0; 7 * DECADE.len()];
    let mut at = 0;
    while at < bounds.len() {
        bounds[at] = DECADE[at % DECADE.len()] * 10_u64.pow((at / DECADE.len()) as u32);
        at += 1;
    }
    bounds
};

pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

pub fn millis(duration: Duration) -> f64 {
    micros(duration) as f64 / 1e3
}

pub struct Histogram {
    bounds: &'static [u64],
    /// One for each bound, and one for everything beyond.
    buckets: Box<[AtomicU64]>,
    sum_micros: AtomicU64,
}

impl Histogram {
    pub fn new(bounds: &'static [u64]) -> Self {
        Self {
            bounds,
            buckets: (0..=bounds.len()).map(|_| AtomicU64::new(0)).collect(),
            sum_micros: AtomicU64::new(0),
        }
    }

    /// Counts `count` equal durations that add up to `total`.
    pub fn observe(&self, total: Duration, count: u64) {
        let total = micros(total);
        let Some(each) = total.checked_div(count) else {
            return;
        };
        let bucket = self.bounds.partition_point(|&bound| bound < each);
        self.buckets[bucket].fetch_add(count, Relaxed);
        self.sum_micros.fetch_add(total, Relaxed);
    }

    pub fn read(&self) -> Distribution {
        let buckets = self.buckets.iter();
        Distribution {
            bounds: self.bounds,
            buckets: buckets.map(|bucket| bucket.load(Relaxed)).collect(),
            sum_micros: self.sum_micros.load(Relaxed),
        }
    }
}

/// A histogram's counts at one moment, or their growth between two.
#[derive(Clone, Debug, Default)]
pub struct Distribution {
    bounds: &'static [u64],
    buckets: Vec<u64>,
    sum_micros: u64,
}

impl Distribution {
    /// Replaces each count by `merge` of it and its like in `other`.
    pub fn combine(&mut self, other: &Self, merge: fn(u64, u64) -> u64) {
        if self.buckets.is_empty() {
            self.bounds = other.bounds;
            self.buckets = vec![0; other.buckets.len()];
        }
        for (own, &other) in self.buckets.iter_mut().zip(&other.buckets) {
            *own = merge(*own, other);
        }
        self.sum_micros = merge(self.sum_micros, other.sum_micros);
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// `bound` is in microseconds, and one of the histogram's own.
    pub fn count_up_to(&self, bound: u64) -> u64 {
        let within = self.bounds.partition_point(|&own| own <= bound);
        self.buckets[..within].iter().sum()
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_micros as f64 / 1e6
    }

    pub fn mean_ms(&self) -> Option<f64> {
        Some(self.sum_micros.checked_div(self.count())? as f64 / 1e3)
    }

    /// The nearest-rank quantile, taking the durations in a bucket as evenly spread.
    pub fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        let mut rank = ((self.count() as f64 * quantile).ceil() as u64).max(1);
        let mut lower = 0;
        for (at, &count) in self.buckets.iter().enumerate() {
            let upper = self.bounds.get(at).copied().unwrap_or(lower);
            if rank <= count {
                let into_bucket = (rank as f64 - 0.5) / count as f64;
                let micros = lower as f64 + (upper - lower) as f64 * into_bucket;
                return Some(micros.round() / 1e3);
            }
            (rank, lower) = (rank - count, upper);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_coarse_bound_is_a_fine_one() {
        assert!(COARSE.iter().all(|bound| FINE.contains(bound)));
    }

    #[test]
    fn quantiles_are_within_eight_percent_of_the_exact_ones_at_every_scale() {
        let mut random = fastrand::Rng::with_seed(7);
        for scale in [200, 3_000, 45_000, 2_000_000, 80_000_000] {
            let mut exact: Vec<u64> = (0..500).map(|_| random.u64(scale..scale * 9)).collect();
            exact.sort();
            let histogram = Histogram::new(FINE);
            for &sample in &exact {
                histogram.observe(Duration::from_micros(sample), 1);
            }
            for (quantile, rank) in [(0.5, 250), (0.9, 450), (0.99, 495)] {
                let estimate = histogram.read().quantile_ms(quantile).unwrap();
                let error = estimate * 1e3 / exact[rank - 1] as f64 - 1.0;
                assert!(error.abs() < 0.08, "{quantile} at {scale}: {error}");
            }
        }
    }

    #[test]
    fn nothing_observed_has_no_quantile_and_no_mean() {
        let empty = Histogram::new(FINE).read();
        assert_eq!((empty.quantile_ms(0.5), empty.mean_ms()), (None, None));
    }
}
