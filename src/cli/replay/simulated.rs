//! Replays a trace against simulated fleets, in virtual time.

use std::{path::PathBuf, time::Duration};

use anyhow::ensure;
use clap::value_parser;

use crate::{
    cli::{profile_file::read_profile, terminal::progress_bar},
    schedule::{Policy, QueueConfig, Settings, Split},
    sim::replay::{
        Autoscale, Layout, Profile, Quantization, Report, Run, ScalingRule, Scenario, SizeRange,
        Trace,
    },
};

#[derive(clap::Args)]
#[group(conflicts_with = "url")]
pub struct Simulated {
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
    /// Grow and shrink the fleet within this many instances, such as 2..16, starting from --fleet
    #[arg(long, value_name = "MIN..MAX", conflicts_with = "best_split")]
    autoscale: Option<SizeRange>,
    /// How long an engine takes to start
    #[arg(long, value_name = "DURATION", default_value = "3m", requires = "autoscale", value_parser = within_a_day)]
    startup: Duration,
    /// The rule that sizes the fleet
    #[arg(
        long,
        value_name = "RULE",
        default_value = "demand",
        requires = "autoscale",
        ignore_case = true
    )]
    scale_by: ScalingRule,
    /// Add load, size and attainment over time to --json, as --autoscale does
    #[arg(long)]
    timeline: bool,
    /// Policies to compare [default: all; with --best-split or --autoscale, cache-aware]
    #[arg(long = "policy", value_name = "POLICIES", value_delimiter = ',')]
    policies: Vec<Policy>,
    /// When a request goes through a pair: always, auto, never or elastic
    #[arg(long, value_name = "WHEN", default_value = "always")]
    prefill_decode_split: Split,
    /// Let every P and D take either leg, so that roles can move
    #[arg(long)]
    movable: bool,
    /// Let the engines publish KV events, and the router follow them
    #[arg(long)]
    kv_events: bool,
    /// Other prompts that go straight to half of the engines, as a share of the trace's
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share)]
    outside_traffic: f64,
    /// Routers that take requests in turn and share their state
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u8).range(1..=16))]
    replicas: u8,
    /// How long a request may wait in the queue, as queue.max_wait
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = within_a_day)]
    max_wait: Duration,
    /// A TOML file of engine speeds and sizes, as `baton calibrate` prints; the flags below beat it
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

fn share(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse() {
        Ok(share @ 0.0..=1.0) => Ok(share),
        _ => Err("expected a number from 0 to 1"),
    }
}

fn within_a_day(text: &str) -> Result<Duration, &'static str> {
    let wait = humantime::parse_duration(text).ok();
    wait.filter(|wait| *wait <= Duration::from_secs(86_400))
        .ok_or("expected a duration of at most a day, such as 30s")
}

impl Simulated {
    fn load_profile(&self) -> anyhow::Result<Profile> {
        let mut profile = match &self.profile {
            Some(path) => read_profile(path)?,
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
            None if self.autoscale.is_some() => (self.layouts.clone(), &[Policy::CacheAware]),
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
                    movable: self.movable,
                    queue: QueueConfig {
                        max_wait: self.max_wait,
                        ..QueueConfig::default()
                    },
                    rate,
                    kv_events: self.kv_events,
                    outside_traffic: self.outside_traffic,
                    autoscale: self.autoscale.map(|range| Autoscale {
                        range,
                        startup: self.startup,
                        rule: self.scale_by,
                    }),
                    has_timeline: self.timeline,
                    replicas: self.replicas.into(),
                }));
            }
        }
        scenarios
    }

    pub fn play(&self, trace: &Trace, rates: &[f64], report: &mut Report) -> anyhow::Result<()> {
        for layout in &self.layouts {
            let roles = layout.counts().count();
            let fits = self.autoscale.is_none_or(|range| range.max >= roles);
            ensure!(
                fits,
                "--autoscale must allow {roles} instances, one for each role of {layout}"
            );
        }
        let scenarios = self.scenarios(report.profile.insert(self.load_profile()?), rates);
        let bar = progress_bar(scenarios.len() * trace.request_count())?;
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
