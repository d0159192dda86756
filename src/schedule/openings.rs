//! Where room may have opened, so that a large fleet need not be searched whole.

use std::collections::VecDeque;

const REMEMBERED: usize = 8;

#[derive(Debug, Default)]
pub struct Openings {
    /// The slots whose load fell last, newest first.
    latest: VecDeque<usize>,
    /// Whether the queue has yet to look.
    pub is_news: bool,
    /// Set until the queue has looked at every endpoint.
    pub anywhere: bool,
}

impl Openings {
    pub fn note(&mut self, slot: usize) {
        self.latest.retain(|&known| known != slot);
        self.latest.truncate(REMEMBERED - 1);
        self.latest.push_front(slot);
    }

    /// Time has passed, or the fleet has changed.
    pub fn note_anywhere(&mut self) {
        (self.is_news, self.anywhere) = (true, true);
    }

    pub fn latest(&self) -> impl Iterator<Item = usize> {
        self.latest.iter().copied()
    }
}
