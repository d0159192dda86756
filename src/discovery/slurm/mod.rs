//! Instances from Slurm jobs.

mod command;
mod history;
mod job;
mod state;

use std::{num::NonZeroU16, time::Duration};

use serde::Deserialize;
use tokio::time::{Instant, sleep};

pub use self::command::CommandLine;
use self::{history::History, job::QueueFormat};
use super::{
    BackOff, Sources,
    candidate::{DEFAULT_PORT, publish},
};
use crate::{fleet::Source, schedule::Scheduler};

/// Every poll is work for the controller, which the whole cluster shares.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// The `[slurm]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    /// What the name or the comment of an engine's job starts with.
    pub name: String,
    /// For jobs whose comment names no port.
    pub port: NonZeroU16,
    pub squeue: CommandLine,
    pub sacct: CommandLine,
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    /// For each run of a command.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        Self {
            name: "baton".into(),
            port: DEFAULT_PORT,
            // Anyone can name a job, and would then be sent prompts: trust only this user's.
            squeue: CommandLine::new("squeue", &["--me"]),
            sacct: CommandLine::new("sacct", &[]),
            interval: Duration::from_secs(5),
            timeout: Duration::from_secs(30),
        }
    }
}

/// Keeps the registry in line with the queue, for ever.
pub async fn watch_slurm(config: SlurmConfig, scheduler: Scheduler, sources: Sources) {
    let interval = config
        .interval
        .clamp(SHORTEST_INTERVAL, Duration::from_secs(3600));
    let mut back_off = BackOff::new(interval, interval * 8);
    let mut history = History::default();
    loop {
        let outcome = poll(&config, &mut history).await;
        publish(Source::Slurm, history.candidates(), &scheduler, &sources);
        let wait = match outcome {
            Ok(()) => {
                sources.succeeded(Source::Slurm.name());
                back_off.reset();
                interval
            }
            Err(error) => {
                sources.failed(Source::Slurm.name(), format_args!("{error:#}"));
                back_off.next_wait()
            }
        };
        sleep(wait).await;
    }
}

async fn poll(config: &SlurmConfig, history: &mut History) -> anyhow::Result<()> {
    let format = QueueFormat::new(getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)));
    let listing = ["--noheader", "--array", "--states=all", &format.argument()];
    let queue = config.squeue.run(&listing, config.timeout).await?;
    let missing = history.listed(format.parse(&queue, config)?, Instant::now().into_std());
    if missing.is_empty() {
        return Ok(());
    }
    let jobs = format!("--jobs={}", missing.join(","));
    let look_up = [
        "--noheader",
        "--parsable2",
        "--allocations",
        "--format=JobID,State",
        &jobs,
    ];
    let records = match config.sacct.run(&look_up, config.timeout).await {
        // sacct has no other way to say that this cluster keeps no records.
        Err(error) if error.to_string().contains("accounting storage is disabled") => String::new(),
        outcome => outcome?,
    };
    history.accounted(&records);
    Ok(())
}
