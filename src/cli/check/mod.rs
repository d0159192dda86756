//! `baton check`: tries a configuration against its engines, through a private router.

mod advice;
mod aliases;
mod events;
mod evidence;
mod instance;
mod plan;
mod pools;
mod private_router;
mod problem;
mod report;
mod resuming;
mod reversed;
mod trial;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use tracing::level_filters::LevelFilter;

use self::{
    instance::ProbedInstance,
    private_router::{LONGEST_TIMEOUT, isolated, settle},
    problem::Problem,
    report::Report,
    trial::Trials,
};
use super::{
    config::{Config, ConfigArgs},
    credentials::engine_client,
    logging,
    router::Router,
    terminal::inert_json,
};
use crate::discovery::StateFile;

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
    Ok(ExitCode::from(u8::from(!report.ok)))
}

async fn check(args: &Args) -> anyhow::Result<Report> {
    let mut config = args.config.load()?;
    let client = engine_client(&config)?;
    adopt_saved_instances(&mut config)?;
    config.telemetry.check_trace_file()?;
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
    let key = format!("{:032x}", rand::random::<u128>());
    let retry = config.retry.clone();
    let (pools, pool_problems) = pools::try_all(&config).await;
    let pooled_models = Vec::from_iter(config.pools.iter().map(|pool| pool.model.clone()));
    let router = Router::start(isolated(config, &key)?).await?;
    router.scheduler.lead_role_moves(false);
    let mut problems = Vec::from_iter(settle(&router, source_count, timeout).await);
    for source in router.sources.statuses() {
        if let Some(error) = source.error {
            let fix = "check its settings and this machine's access to it";
            problems.push(Problem::new(source.name, error, fix));
        }
    }

    let instances = router.scheduler.read(ProbedInstance::all);
    problems.extend(instances.iter().flat_map(ProbedInstance::problems));
    // What the fleet lacks may be for a pool to launch.
    if pools.is_empty() {
        problems.extend(plan::gaps(&instances));
    }
    problems.extend(pool_problems);
    problems.extend(aliases::problems(&router.scheduler, &pooled_models));
    let trials = Trials {
        router: &router,
        client,
        key,
        timeout,
    };
    let mut outcomes = trials.run(plan::routes(&instances)).await;
    outcomes.extend(trials.run_reversed(&instances).await);
    let resuming = resuming::stream_kinds(&instances, &retry, &trials.client, timeout).await;
    let kv_events = trials.event_sources(&instances).await;
    Ok(Report::new(
        instances, outcomes, resuming, kv_events, pools, problems,
    ))
}

/// Reads the state file without ever writing it: a running router may own it.
fn adopt_saved_instances(config: &mut Config) -> anyhow::Result<()> {
    let Some(path) = config.state_file.take() else {
        return Ok(());
    };
    let saved = StateFile::new(path).load()?.unwrap_or_default().instances;
    let instances = &mut config.instances;
    instances.retain(|configured| !saved.contains_key(&configured.id));
    instances.extend(saved.into_values().map(|registration| registration.spec));
    Ok(())
}
