//! `baton replay`: plays a trace against a live URL, or against simulated fleets in virtual time.

use std::{
    fs::{self, File},
    io::{self, BufReader, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use clap::{ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    fleet::Address,
    schedule::{Policy, Settings, Split},
    sim::replay::{
        Layout, LiveTarget, Profile, Quantization, Report, Run, Scenario, Targets, Trace, Workload,
    },
};

const SYNTHETIC_REQUESTS: usize = 4000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  baton replay --workload chat --rate 1,2
  baton replay trace.jsonl --best-split 12 --html report.html
  baton replay trace.jsonl --url http://127.0.0.1:8800 --requests 500")]
pub struct Args {
    /// A JSONL trace in Mooncake's format [default: the chat workload]
    trace: Option<PathBuf>,
    /// A built-in workload, instead of a trace
    #[arg(
        long,
        value_name = "NAME",
        ignore_case = true,
        conflicts_with = "trace"
    )]
    workload: Option<Workload>,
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

#[derive(clap::Args)]
#[group(conflicts_with = "url")]
struct Simulated {
    /// Fleets to compare, such as 8p4d,6p6d,12h
    #[arg(
        long = "fleet",
        value_name = "FLEETS",
        default_value = "8p4d",
        value_delimiter = ','
    )]
    layouts: Vec<Layout>,
    /// Try every division of this many instances between P and D
    #[arg(long, value_name = "COUNT", conflicts_with = "layouts", value_parser = value_parser!(u16).range(2..=256))]
    best_split: Option<u16>,
    /// Policies to compare [default: all; with --best-split, cache-aware]
    #[arg(long = "policy", value_name = "POLICIES", value_delimiter = ',')]
    policies: Vec<Policy>,
    /// When a request goes through a pair: always, auto or never
    #[arg(long, value_name = "WHEN", default_value = "always")]
    prefill_decode_split: Split,
    /// Routers that take requests in turn and share their state
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u8).range(1..=16))]
    replicas: u8,
    /// A TOML file of engine speeds and sizes; the flags below beat it
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Prompt tokens in one engine step; 0 for one whole prompt at a time [default: 8192]
    #[arg(long, value_name = "TOKENS")]
    batch_tokens: Option<u32>,
    /// The format of the weights [default: fp16]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    quantization: Option<Quantization>,
    /// Tokens drafted in each decode step, from 0 to 8 [default: 0]
    #[arg(long, value_name = "TOKENS")]
    speculation_depth: Option<u8>,
    /// The chance that a drafted token is accepted [default: 0.7]
    #[arg(long, value_name = "SHARE")]
    acceptance_rate: Option<f64>,
}

#[derive(clap::Args)]
struct Live {
    /// Send the requests to this router or engine, in real time
    #[arg(long)]
    url: Option<Address>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME", requires = "url")]
    model: Option<String>,
    /// Send this bearer token
    #[arg(
        long,
        value_name = "KEY",
        env = "BATON_REPLAY_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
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
        let (skip, count) = (
            self.skip as usize,
            self.requests.map(|count| count as usize),
        );
        let (whole, name) = match &self.trace {
            Some(path) => {
                let read = || Trace::read(BufReader::new(File::open(path)?));
                let name = path.display().to_string();
                (
                    read().with_context(|| format!("cannot read the trace {name}"))?,
                    name,
                )
            }
            None => {
                let workload = self.workload.unwrap_or(Workload::Chat);
                let name = workload
                    .to_possible_value()
                    .context("the workload has no name")?;
                (
                    workload.trace(skip + count.unwrap_or(SYNTHETIC_REQUESTS))?,
                    format!("the {} workload", name.get_name()),
                )
            }
        };
        let total = whole.request_count();
        let excerpt = whole.excerpt(skip, count.unwrap_or(total)).ok();
        Ok((
            excerpt
                .with_context(|| format!("--skip {skip} leaves none of the {total} requests"))?,
            name,
        ))
    }
}

impl Simulated {
    fn load_profile(&self) -> anyhow::Result<Profile> {
        let mut profile = match &self.profile {
            Some(path) => {
                let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(path)?)?);
                read().with_context(|| format!("cannot read the profile {}", path.display()))?
            }
            None => Profile::default(),
        };
        profile.batch_tokens = self.batch_tokens.unwrap_or(profile.batch_tokens);
        profile.quantization = self.quantization.unwrap_or(profile.quantization);
        profile.speculation_depth = self.speculation_depth.unwrap_or(profile.speculation_depth);
        profile.acceptance_rate = self.acceptance_rate.unwrap_or(profile.acceptance_rate);
        profile.validate().map_err(anyhow::Error::msg)?;
        Ok(profile)
    }

    fn scenarios(&self, profile: &Profile, rates: &[f64]) -> Vec<Scenario> {
        let (layouts, usual_policies): (_, &[_]) = match self.best_split {
            Some(instances) => (
                Layout::splits(instances.into()).collect(),
                &[Policy::CacheAware],
            ),
            None => (self.layouts.clone(), &Policy::ALL),
        };
        let policies = if self.policies.is_empty() {
            usual_policies
        } else {
            &self.policies
        };
        let mut scenarios = Vec::new();
        for &rate in rates {
            for &layout in &layouts {
                scenarios.extend(policies.iter().map(|&policy| Scenario {
                    layout,
                    profile: profile.clone(),
                    settings: Settings {
                        policy,
                        prefill_decode_split: self.prefill_decode_split,
                        ..Settings::default()
                    },
                    rate,
                    replicas: self.replicas.into(),
                }));
            }
        }
        scenarios
    }

    fn play(&self, trace: &Trace, rates: &[f64], report: &mut Report) -> anyhow::Result<()> {
        let scenarios = self.scenarios(report.profile.insert(self.load_profile()?), rates);
        let bar = progress_bar(scenarios.len(), trace)?;
        report.runs.extend(scenarios.iter().map(|scenario| Run {
            fleet: scenario.layout.to_string(),
            policy: Some(scenario.settings.policy),
            rate: scenario.rate,
            summary: scenario.run(trace, report.targets, || bar.inc(1)),
        }));
        if self.best_split.is_some() {
            report.name_best_splits();
        }
        Ok(())
    }
}

impl Live {
    async fn play(
        &self,
        url: &Address,
        trace: &Trace,
        rates: &[f64],
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let target =
            LiveTarget::connect(url.clone(), self.model.clone(), self.api_key.clone()).await?;
        let bar = progress_bar(rates.len(), trace)?;
        for &rate in rates {
            let (summary, first_error) =
                target.run(trace, rate, report.targets, || bar.inc(1)).await;
            if let Some(error) = first_error {
                bar.suspend(|| {
                    eprintln!(
                        "warning: {} requests failed at rate {rate}; the first: {error:#}",
                        summary.failed
                    )
                });
            }
            report.runs.push(Run {
                fleet: url.to_string(),
                policy: None,
                rate,
                summary,
            });
        }
        Ok(())
    }
}

/// It shows only on a terminal, and goes when dropped.
fn progress_bar(runs: usize, trace: &Trace) -> anyhow::Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} requests, {eta} left")?;
    Ok(ProgressBar::new((runs * trace.request_count()) as u64).with_style(style))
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
    match &args.live.url {
        Some(url) => {
            args.live
                .play(url, &trace, &args.rates, &mut report)
                .await?
        }
        None => args.simulated.play(&trace, &args.rates, &mut report)?,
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
