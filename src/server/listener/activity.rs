//! What a connection is waiting for, and so by when its client must act.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::config::ConnectionConfig;

/// Shared by a connection's socket, its requests and its timer.
pub struct Activity {
    config: ConnectionConfig,
    state: Mutex<State>,
}

struct State {
    requests: u32,
    /// What the client owes while no request is open, and since when.
    wait: (Wait, Instant),
    write_blocked_since: Option<Instant>,
    /// HTTP/2 clients send pings and settings, so their bytes need not begin a request.
    multiplexed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Headers,
    NextRequest,
    Reading,
}

impl Activity {
    pub fn new(config: &ConnectionConfig) -> Self {
        Self {
            config: config.clone(),
            state: Mutex::new(State {
                requests: 0,
                wait: (Wait::Headers, Instant::now()),
                write_blocked_since: None,
                multiplexed: false,
            }),
        }
    }

    pub fn bytes_arrived(&self) {
        let mut state = self.state.lock();
        if state.requests == 0 && state.wait.0 == Wait::NextRequest && !state.multiplexed {
            state.wait = (Wait::Headers, Instant::now());
        }
    }

    pub fn request_began(&self, multiplexed: bool) {
        let mut state = self.state.lock();
        state.requests += 1;
        state.multiplexed = multiplexed;
    }

    pub fn request_ended(&self) {
        let mut state = self.state.lock();
        state.requests -= 1;
        state.wait = (Wait::NextRequest, Instant::now());
    }

    pub fn set_write_blocked(&self, blocked: bool) {
        let now = Instant::now();
        let mut state = self.state.lock();
        state.write_blocked_since = blocked.then_some(now);
        // A reply's last bytes leave after its request has ended, and that is not idleness.
        if state.wait.0 == Wait::NextRequest {
            state.wait.1 = now;
        }
    }

    pub fn is_write_blocked(&self) -> bool {
        self.state.lock().write_blocked_since.is_some()
    }

    pub fn has_requests(&self) -> bool {
        self.state.lock().requests > 0
    }

    pub fn is_multiplexed(&self) -> bool {
        self.state.lock().multiplexed
    }

    /// Completes when the connection has had no request for `span`, counted from now at the earliest.
    pub async fn unused_for(&self, span: Duration) {
        let mut left = span;
        while !left.is_zero() {
            sleep(left).await;
            let state = self.state.lock();
            left = match state.requests {
                0 => span.saturating_sub(state.wait.1.elapsed()),
                _ => span,
            };
        }
    }

    /// Completes when the client has taken too long.
    ///
    /// It never sleeps longer than the shortest time-out. A wait that begins meanwhile therefore
    /// cannot be missed, and nothing has to wake or reset the timer.
    pub async fn overdue(&self) -> Wait {
        let shortest = (self.config.header_timeout)
            .min(self.config.write_timeout)
            .min(self.config.idle_timeout);
        loop {
            match self.time_left() {
                Some((wait, Duration::ZERO)) => return wait,
                Some((_, left)) => sleep(left.min(shortest)).await,
                None => sleep(shortest).await,
            }
        }
    }

    fn time_left(&self) -> Option<(Wait, Duration)> {
        let state = self.state.lock();
        let (wait, since) = match state.write_blocked_since {
            Some(since) => (Wait::Reading, since),
            None if state.requests == 0 => state.wait,
            None => return None,
        };
        let allowed = match wait {
            Wait::Headers => self.config.header_timeout,
            Wait::NextRequest => self.config.idle_timeout,
            Wait::Reading => self.config.write_timeout,
        };
        Some((wait, allowed.saturating_sub(since.elapsed())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait that runs out under the default time-outs, and after how many seconds.
    async fn outcome(script: impl AsyncFnOnce(&Activity)) -> (Wait, u64) {
        let activity = Activity::new(&ConnectionConfig::default());
        let start = Instant::now();
        let timer = async { (activity.overdue().await, start.elapsed().as_secs()) };
        tokio::join!(timer, script(&activity)).0
    }

    async fn pass(seconds: u64) {
        sleep(Duration::from_secs(seconds)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn dripping_headers_does_not_extend_their_time() {
        let drip = async |activity: &Activity| {
            for _ in 0..10 {
                activity.bytes_arrived();
                pass(7).await;
            }
        };
        assert_eq!(outcome(drip).await, (Wait::Headers, 30));
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_may_last_for_ever_and_idleness_counts_from_its_end() {
        let long_stream = async |activity: &Activity| {
            activity.request_began(false);
            pass(10_001).await;
            activity.request_ended();
        };
        assert_eq!(outcome(long_stream).await, (Wait::NextRequest, 10_121));
    }

    #[tokio::test(start_paused = true)]
    async fn a_later_request_has_its_header_time_from_its_first_byte() {
        for (multiplexed, expected) in [
            (false, (Wait::Headers, 71)),
            (true, (Wait::NextRequest, 120)),
        ] {
            let second_request = async |activity: &Activity| {
                activity.request_began(multiplexed);
                activity.request_ended();
                pass(41).await;
                activity.bytes_arrived();
            };
            assert_eq!(outcome(second_request).await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_unused_only_from_the_end_of_its_last_request() {
        let (activity, start) = (Activity::new(&ConnectionConfig::default()), Instant::now());
        activity.request_began(false);
        let stream = async {
            pass(29).await;
            activity.request_ended();
        };
        tokio::join!(activity.unused_for(Duration::from_secs(10)), stream);
        assert_eq!(start.elapsed().as_secs(), 39);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_reader_that_makes_no_progress_is_cut_off() {
        let slow_then_stuck = async |activity: &Activity| {
            activity.request_began(false);
            activity.set_write_blocked(true);
            pass(59).await;
            activity.set_write_blocked(false);
            activity.set_write_blocked(true);
        };
        assert_eq!(outcome(slow_then_stuck).await, (Wait::Reading, 119));
    }
}
