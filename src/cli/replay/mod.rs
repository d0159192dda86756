//! `baton replay`: plays a trace against a live URL, or against simulated fleets in virtual time.

mod live;
mod simulated;

use std::{
    fs::{self, File},
    io::{self, Write},
    num::NonZeroU32,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail};
use clap::{ValueEnum, value_parser};

use self::{live::Live, simulated::Simulated};
use crate::{
    cli::terminal::inert,
    sim::replay::{ReadOptions, Report, SyntheticWorkload, Targets, TimeUnit, Trace},
};

const SYNTHETIC_REQUESTS: usize = 4000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  baton replay --workload chat --rate 1,2
  baton replay trace.jsonl --best-split 12 --html report.html
  baton replay trace.jsonl --url http://127.0.0.1:8800 --requests 500")]
pub struct Args {
    /// A trace: Baton's, Mooncake's or Bailian's JSONL, or Azure's or BurstGPT's CSV [default: the chat workload]
    trace: Option<PathBuf>,
    /// The unit of the trace's timestamps [default: that of its format]
    #[arg(long, value_name = "UNIT", ignore_case = true, requires = "trace")]
    time_unit: Option<TimeUnit>,
    /// The tokens that each of the trace's hash_ids stands for [default: 512; Bailian's 16]
    #[arg(long, value_name = "TOKENS", requires = "trace", value_parser = value_parser!(u32).range(4..=65_536))]
    block_tokens: Option<u32>,
    /// Play only the trace's requests for this model
    #[arg(long, value_name = "NAME", requires = "trace")]
    only_model: Option<String>,
    /// A built-in workload, instead of a trace
    #[arg(
        long,
        value_name = "NAME",
        ignore_case = true,
        conflicts_with = "trace"
    )]
    workload: Option<SyntheticWorkload>,
    /// Play at most this many requests [default: a whole trace, or 4000]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=10_000_000))]
    requests: Option<u32>,
    /// Leave out this many requests at the start
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = value_parser!(u32).range(..=10_000_000))]
    skip: u32,
    /// Multiples of the trace's own arrival rate, one run for each
    #[arg(long = "rate", value_name = "RATES", default_value = "1", value_delimiter = ',', value_parser = rate)]
    rates: Vec<f64>,
    /// The target for time to first token
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    target_ttft: Duration,
    /// The target for an answer's mean time between tokens
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = humantime::parse_duration)]
    target_itl: Duration,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Against a simulated fleet")]
    simulated: Simulated,
    #[command(flatten, next_help_heading = "Against a live server")]
    live: Live,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse() {
        Ok(rate @ 0.01..=10_000.0) => Ok(rate),
        _ => Err("expected a number from 0.01 to 10000"),
    }
}

impl Args {
    /// The requests to play, and a name for where they came from.
    fn load_trace(&self) -> anyhow::Result<(Trace, String)> {
        let skip = self.skip as usize;
        let count = self.requests.map(|count| count as usize);
        let (whole, name) = match &self.trace {
            Some(path) => {
                let options = ReadOptions {
                    time_unit: self.time_unit,
                    block_tokens: self.block_tokens.and_then(NonZeroU32::new),
                    model: self.only_model.clone(),
                };
                let read = || Trace::read_with(File::open(path)?, &options);
                let name = path.display().to_string();
                let (trace, notes) =
                    read().with_context(|| format!("cannot read the trace {name}"))?;
                for note in notes {
                    eprintln!("note: {}", inert(&note));
                }
                (trace, name)
            }
            None => {
                let workload = self.workload.unwrap_or(SyntheticWorkload::Chat);
                let name = workload.to_possible_value().context("unnamed workload")?;
                let trace = workload.trace(skip + count.unwrap_or(SYNTHETIC_REQUESTS))?;
                (trace, format!("the {} workload", name.get_name()))
            }
        };
        let total = whole.request_count();
        let Ok(excerpt) = whole.excerpt(skip, count.unwrap_or(total)) else {
            bail!("--skip {skip} leaves none of the {total} requests");
        };
        Ok((excerpt, name))
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (trace, name) = args.load_trace()?;
    let mut report = Report {
        trace: name,
        requests: trace.request_count(),
        simulated: args.live.url.is_none(),
        profile: None,
        targets: Targets {
            ttft_seconds: args.target_ttft.as_secs_f64(),
            itl_seconds: args.target_itl.as_secs_f64(),
        },
        runs: Vec::new(),
        best_splits: Vec::new(),
    };
    let rates = &args.rates;
    match &args.live.url {
        Some(url) => args.live.play(url, &trace, rates, &mut report).await?,
        None => args.simulated.play(&trace, rates, &mut report)?,
    }

    // The figures are printed first, so a page that cannot be written loses nothing.
    let text = if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    let printed = io::stdout().write_all(text.as_bytes());
    if let Some(path) = &args.html {
        fs::write(path, report.html())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if report.runs.iter().all(|run| run.summary.served == 0) => Ok(ExitCode::FAILURE),
        _ => Ok(ExitCode::SUCCESS),
    }
}
