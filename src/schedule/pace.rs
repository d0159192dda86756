//! How fast an endpoint prefills, how much it has left to do, and whether it should get more.
//!
//! Work is counted in tokens and times in seconds since the scheduler started. Every time that
//! matters is derived from a learned speed, so the rules hold on any hardware.

use std::collections::VecDeque;

/// What engines commonly prefill in one step.
pub(super) const BATCH: f64 = 8192.0;
/// Two batches: the one being computed, and the next.
const WINDOW: f64 = 2.0 * BATCH;
/// A prompt too large for the window goes when this little is left ahead of it.
const LEAD: f64 = 1024.0;
/// With this much waiting, full batches matter more than order, and the lead is a whole window.
const DEEP_QUEUE: f64 = 32.0 * BATCH;
/// The lead always covers the time it takes a request to reach its engine.
const TRANSIT_SECONDS: f64 = 0.005;
/// The context length at which attention costs as much as the rest of a dense model.
const ATTENTION_PARITY: f64 = 80_000.0;
const WORK_PER_REQUEST: f64 = 128.0;
/// An endpoint is stalled after this many times the silence that its work explains.
const STALL_FACTOR: f64 = 3.0;
/// Shorter silences, and shorter measurements, are noise.
const NOISE_SECONDS: f64 = 0.5;

/// The cost of a prefill, in tokens at the start of a prompt.
pub(super) fn prefill_work(tokens: u32, cached: u32) -> f64 {
    let (tokens, cached) = (f64::from(tokens), f64::from(cached.min(tokens)));
    WORK_PER_REQUEST + (tokens - cached) * (1.0 + (tokens + cached) * ATTENTION_PARITY.recip())
}

/// Work over time, with old samples fading.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rate {
    work: f64,
    seconds: f64,
    samples: f64,
}

impl Rate {
    pub fn merge(&mut self, other: Self) {
        self.work += other.work;
        self.seconds += other.seconds;
        self.samples += other.samples;
    }

    pub fn speed(self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.work / self.seconds)
    }

    /// How many times longer than at `speed` its work took. Small differences count as none, or an
    /// idle fleet would send everything to one endpoint.
    pub fn slowness(self, speed: f64) -> f64 {
        let padding = NOISE_SECONDS * speed / 10.0;
        let ratio = (self.seconds * speed + padding) / (self.work + padding);
        if self.samples < 3.0 || (0.8..1.25).contains(&ratio) {
            1.0
        } else {
            ratio.clamp(0.1, 10.0)
        }
    }

    /// Moves a little towards `other`.
    pub fn blended(mut self, other: Self) -> Self {
        self.add(other.work, other.seconds);
        self
    }

    fn add(&mut self, work: f64, seconds: f64) {
        let keep = 1.0 - (work / (32.0 * BATCH)).clamp(1.0 / 64.0, 0.25);
        self.work = self.work * keep + work;
        self.seconds = self.seconds * keep + seconds;
        self.samples = self.samples * keep + 1.0;
    }
}

/// A prefill whose end will be seen.
#[derive(Clone, Copy, Debug)]
struct Flight {
    id: u64,
    work: f64,
    sent: f64,
    /// The backlog that it found, if anything was in flight.
    ahead: Option<f64>,
}

#[derive(Debug, Default)]
pub(super) struct Pace {
    flights: VecDeque<Flight>,
    pending: f64,
    /// When the first flight's turn came.
    since: f64,
    /// The most that can be done before some flight has to end.
    stride: f64,
    /// Whether the time since then also went to work that is not in `flights`.
    is_muddled: bool,
    /// Other replicas' backlog, and when it was read.
    peer_backlog: (f64, f64),
    /// Measured over all the time that it was busy. Zero until known.
    speed: f64,
    busy: Rate,
    /// Measured on prefills that found it idle.
    solo: Rate,
    /// Evidence that prefills wait for each other (positive) or run side by side (negative).
    serial_votes: Option<i8>,
}

impl Pace {
    pub fn rate(&self) -> Rate {
        self.busy
    }

    /// The work of this replica that is predicted to be left.
    pub fn own_backlog(&self, now: f64) -> f64 {
        let done = ((now - self.since) * self.speed).clamp(0.0, self.stride);
        (self.pending - done).max(0.0)
    }

    pub fn peer_backlog(&self, now: f64) -> f64 {
        let (work, read_at) = self.peer_backlog;
        (work - (now - read_at) * self.speed).max(0.0)
    }

    pub fn backlog(&self, now: f64) -> f64 {
        self.own_backlog(now) + self.peer_backlog(now)
    }

    pub fn set_peer_backlog(&mut self, work: f64, now: f64) {
        self.peer_backlog = (work, now);
    }

    /// Whether it has been silent for far longer than its work explains.
    pub fn is_stalled(&self, now: f64) -> bool {
        let silence = now - self.since;
        !self.flights.is_empty()
            && silence > NOISE_SECONDS
            && silence * self.speed > STALL_FACTOR * self.stride
    }

    /// Whether a prefill sent now would wait for those ahead, for a time that can be predicted.
    pub fn is_predictable(&self, now: f64) -> bool {
        self.speed > 0.0 && self.serial_votes.unwrap_or(0) >= 0 && !self.is_stalled(now)
    }

    /// Whether `work` should go now, behind `backlog`, while `waiting` is held for this endpoint.
    pub fn window_admits(&self, work: f64, backlog: f64, waiting: f64) -> bool {
        let lead = (LEAD + WINDOW * (waiting / DEEP_QUEUE).powi(2))
            .min(WINDOW)
            .max(self.speed * TRANSIT_SECONDS);
        // Only an overlap can show whether the engine works in parallel.
        let is_probe = self.serial_votes.is_none() && self.flights.len() < 2;
        backlog <= lead || backlog + work <= WINDOW || is_probe
    }

    pub fn start(&mut self, id: u64, work: f64, now: f64) {
        let backlog = self.backlog(now);
        let ahead = (backlog > 0.0 || !self.flights.is_empty()).then_some(backlog);
        if self.flights.is_empty() {
            self.is_muddled = backlog > 0.0 && self.speed > 0.0;
            self.since = if self.is_muddled {
                now + backlog / self.speed
            } else {
                now
            };
            self.stride = work.max(BATCH);
        }
        self.flights.push_back(Flight {
            id,
            work,
            sent: now,
            ahead,
        });
        self.pending += work;
    }

    pub fn cancel(&mut self, id: u64) {
        self.is_muddled |= self.remove(id).is_some();
    }

    /// Ends a flight that turned out to be `work`.
    pub fn complete(&mut self, id: u64, work: f64, now: f64) {
        let stride = self.stride;
        let Some(flight) = self.remove(id) else {
            return;
        };
        if !self.is_muddled {
            // One long pause should not pass for the engine's speed.
            let longest = (STALL_FACTOR * stride.max(work) / self.speed).max(NOISE_SECONDS);
            self.busy.add(work, (now - self.since).clamp(0.0, longest));
            self.speed = self.busy.speed().unwrap_or(0.0);
        }
        match flight.ahead {
            None => self.solo.add(work, now - flight.sent),
            Some(ahead) => self.vote(work, ahead, now - flight.sent),
        }
        (self.since, self.is_muddled) = (now, self.peer_backlog(now) > 0.0);
    }

    /// Forgets what was learned, for an engine that has restarted.
    pub fn unlearn(&mut self) {
        (self.speed, self.busy, self.solo, self.serial_votes) = Default::default();
        self.is_muddled = true;
    }

    /// Asks whether a prefill's time was nearer to what it would take in line or alone.
    fn vote(&mut self, work: f64, ahead: f64, took: f64) {
        let Some(speed) = self.solo.speed() else {
            return;
        };
        let in_line = (ahead + work) / speed;
        let alone = (work / speed).max(self.solo.seconds / self.solo.samples);
        if in_line >= 1.7 * alone {
            let vote = if took * took > in_line * alone { 1 } else { -1 };
            self.serial_votes = Some((self.serial_votes.unwrap_or(0) + vote).clamp(-4, 4));
        }
    }

    fn remove(&mut self, id: u64) -> Option<Flight> {
        let at = self
            .flights
            .binary_search_by_key(&id, |flight| flight.id)
            .ok()?;
        let flight = self.flights.remove(at)?;
        (self.pending, self.stride) = match self.flights.front() {
            Some(next) => (self.pending - flight.work, next.work.max(BATCH)),
            None => (0.0, 0.0),
        };
        Some(flight)
    }
}
