//! `baton check`: tries a configuration against its engines, through a private router.

mod evidence;
mod member;
mod plan;
mod report;
mod trial;

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    process::ExitCode,
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tracing::level_filters::LevelFilter;

use self::{
    member::Member,
    report::{Problem, Report},
    trial::Trials,
};
use super::{Config, ConfigArgs, Router, Secret, engine_client, logging, terminal::inert_json};
use crate::{
    discovery::StateFile,
    fleet::State,
    schedule::{Policy, Split},
    telemetry::TelemetryConfig,
};

/// How long the fleet must stay unchanged before it counts as known. A D may take its protocol
/// from a P that was probed after it.
const QUIET: Duration = Duration::from_millis(300);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    /// Only validate the configuration and the files that it names; contact nothing
    #[arg(long)]
    offline: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// How long to wait for the first probes, and for each request
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    config: ConfigArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = match check(&args).await {
        Ok(report) => report,
        Err(error) if args.json => Report::of_bad_configuration(&error),
        Err(error) => return Err(error),
    };
    let text = if args.json {
        inert_json(&serde_json::to_string_pretty(&report)?)
    } else {
        report.to_string()
    };
    // A closed pipe changes nothing about the verdict.
    writeln!(io::stdout(), "{text}").ok();
    Ok(if report.ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn check(args: &Args) -> anyhow::Result<Report> {
    let mut config = args.config.load()?;
    let client = engine_client(&config)?;
    adopt_saved_instances(&mut config)?;
    if args.offline {
        return Ok(Report::offline());
    }
    if config.log.level > LevelFilter::INFO {
        logging::init(&config.log);
    }

    let timeout = args.timeout.min(LONGEST_TIMEOUT);
    let source_count = [
        !config.dns.is_empty(),
        config.kubernetes.is_some(),
        config.slurm.is_some(),
    ];
    let source_count = source_count.into_iter().filter(|&is_set| is_set).count();
    let key = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    let router = Router::start(private(config, &key)?).await?;
    let mut problems = Vec::from_iter(settle(&router, source_count, timeout).await);
    for source in router.sources.statuses() {
        let fix = "check its settings and this machine's access to it";
        problems.extend(
            source
                .error
                .map(|error| Problem::new(source.name, error, fix)),
        );
    }

    let members = router.scheduler.read(Member::all);
    problems.extend(members.iter().flat_map(Member::problems));
    problems.extend(plan::gaps(&members));
    let trials = Trials {
        router: &router,
        client,
        key,
        timeout,
    };
    let outcomes = trials.run(plan::routes(&members)).await;
    Ok(Report::new(members, outcomes, problems))
}

/// Reads the state file without ever writing it: a running router may own it.
fn adopt_saved_instances(config: &mut Config) -> anyhow::Result<()> {
    let saved = config
        .state_file
        .take()
        .map(|path| StateFile::new(path).load())
        .transpose()?;
    let saved = saved.flatten().unwrap_or_default().instances;
    config
        .instances
        .retain(|configured| !saved.contains_key(&configured.id));
    config
        .instances
        .extend(saved.into_values().map(|registration| registration.spec));
    Ok(())
}

/// The same fleet behind a router that disturbs no other, and hides no failure.
fn private(mut config: Config, key: &str) -> anyhow::Result<Config> {
    // The address stays, since a layerwise D must be able to call back.
    config.listen.set_port(0);
    config.callback_url = None;
    config.admin_listen = (Ipv4Addr::LOCALHOST, 0).into();
    (config.tls.cert_file, config.tls.key_file) = (None, None);
    let own_key = vec![Secret::new(key).map_err(anyhow::Error::msg)?];
    (config.auth.api_key, config.auth.api_key_file) = (own_key.clone(), None);
    (config.auth.admin_token, config.auth.admin_token_file) = (own_key, None);
    config.share_state = None;
    config.telemetry = TelemetryConfig {
        window: LONGEST_TIMEOUT,
        ..TelemetryConfig::default()
    };
    config.allow_pinning = true;
    (config.policy, config.prefill_decode_split) = (Policy::RoundRobin, Split::Always);
    (config.batch_cap, config.kv_budget_fraction) = (None, None);
    config.retry.attempts = 1;
    config.health.eject_after = u32::MAX;
    Ok(config)
}

/// Waits until every source has answered and every endpoint has been probed.
async fn settle(router: &Router, source_count: usize, timeout: Duration) -> Option<Problem> {
    let began = Instant::now();
    let mut settled_at = None;
    loop {
        let have_answered = router.sources.statuses().len() >= source_count;
        let (version, is_probed) = router.scheduler.read(|registry| {
            let mut states = registry.endpoints().map(|endpoint| endpoint.state());
            (
                registry.version(),
                states.all(|state| state != State::Pending),
            )
        });
        if settled_at == Some(version) || began.elapsed() >= timeout {
            let problem = Problem::new(
                "discovery",
                "a source of instances did not answer in time",
                "check that this machine can reach it, or raise --timeout",
            );
            return (!have_answered).then_some(problem);
        }
        settled_at = (have_answered && is_probed).then_some(version);
        sleep(if settled_at.is_some() {
            QUIET
        } else {
            QUIET / 10
        })
        .await;
    }
}
