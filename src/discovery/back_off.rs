//! The growing wait between attempts to reach a source.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct BackOff {
    first: Duration,
    most: Duration,
    next: Duration,
}

impl BackOff {
    pub fn new(first: Duration, most: Duration) -> Self {
        Self {
            first,
            most,
            next: first,
        }
    }

    /// Doubles each time. Up to a quarter is taken off at random, so that replicas drift apart.
    pub fn next_wait(&mut self) -> Duration {
        let wait = self.next.min(self.most);
        self.next = wait.saturating_mul(2);
        wait - (wait / 4).mul_f64(fastrand::f64())
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_limit_and_start_again_after_a_success() {
        let mut back_off = BackOff::new(Duration::from_secs(4), Duration::from_secs(16));
        for expected in [3..=4, 6..=8, 12..=16, 12..=16] {
            assert!(expected.contains(&back_off.next_wait().as_secs()));
        }

        back_off.reset();

        assert!(back_off.next_wait() <= Duration::from_secs(4));
    }
}
