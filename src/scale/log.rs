//! What the log says of a change to the ledger, and the end of an engine's own log.

use tracing::{info, warn};

use super::ledger::{Launch, Ledger, Stage};

const LOG_END_CHARS: usize = 300;

/// Its last lines, as one.
pub fn end_of(log: &str) -> Option<String> {
    let words = Vec::from_iter(
        log.split(|it: char| it.is_whitespace() || it.is_control())
            .filter(|it| !it.is_empty()),
    );
    let line = words.join(" ");
    let start = line
        .char_indices()
        .nth_back(LOG_END_CHARS)
        .map_or(0, |(at, _)| at);
    (!line.is_empty()).then(|| line[start..].to_owned())
}

pub fn log_changes(old: &Ledger, new: &Ledger) {
    for (pool, record) in &new.pools {
        let before = old.pools.get(pool).cloned().unwrap_or_default();
        if before.wanted != record.wanted {
            info!(
                pool,
                from = before.wanted,
                to = record.wanted,
                reason = record.reason,
                "resizing the pool"
            );
        }
        if record.is_in_crash_loop() && !before.is_in_crash_loop() {
            tracing::error!(
                pool,
                "its engines keep failing, so no more are launched until the pool is changed"
            );
        }
    }
    for (
        id,
        Launch {
            pool,
            stage,
            reason,
            ..
        },
    ) in &new.engines
    {
        match stage {
            _ if old.engines.get(id).is_some_and(|it| it.stage == *stage) => {}
            Stage::Unknown => info!(pool, instance = %id, "launching an engine"),
            Stage::Stopped => info!(pool, instance = %id, reason, "stopping the engine"),
            Stage::Failed => warn!(pool, instance = %id, reason, "the engine has failed"),
            _ => {}
        }
    }
}
