//! `baton demo`: the router and a simulated fleet in one process.

use std::{
    convert::Infallible,
    future::pending,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use tokio::time::timeout;
use tracing::level_filters::LevelFilter;

use super::{
    Config, Router,
    config::{Secret, listen_address},
    logging,
    serve::until_stopped,
};
use crate::{
    fleet::{InstanceSpec, Registry, State},
    schedule::{Policy, Scheduler},
    sim::{
        demo::{DemoFleet, FLEET_SHAPE, inject_faults, send_traffic},
        engine::MODEL,
    },
};

const STARTUP_DEADLINE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Keep simulated people chatting through the router
    #[arg(long)]
    traffic: bool,
    /// Break one engine after another, and mend it again
    #[arg(long)]
    faults: bool,
    /// Where clients connect [default: 127.0.0.1:8800]
    #[arg(
        long,
        value_name = "ADDRESS",
        env = "BATON_LISTEN",
        hide_env_values = true
    )]
    #[arg(value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Where the dashboard and the admin API are served [default: 127.0.0.1:8801]
    #[arg(
        long,
        value_name = "ADDRESS",
        env = "BATON_ADMIN_LISTEN",
        hide_env_values = true
    )]
    #[arg(value_parser = listen_address)]
    admin_listen: Option<SocketAddr>,
    /// Required for controls and request records when the admin listener is not on loopback
    #[arg(
        long,
        value_name = "TOKEN",
        env = "BATON_ADMIN_TOKEN",
        hide_env_values = true
    )]
    admin_token: Option<String>,
    /// How an engine is chosen: round-robin, load-balance or cache-aware
    #[arg(
        long,
        value_name = "NAME",
        env = "BATON_POLICY",
        hide_env_values = true,
        default_value_t
    )]
    policy: Policy,
    /// The least severe level to log: off, error, warn, info, debug or trace
    #[arg(
        long,
        value_name = "LEVEL",
        env = "BATON_LOG_LEVEL",
        hide_env_values = true,
        default_value = "warn"
    )]
    log_level: LevelFilter,
}

impl Args {
    fn config(&self, fleet: &DemoFleet) -> anyhow::Result<Config> {
        let mut config = Config::default();
        config.listen = self.listen.unwrap_or(config.listen);
        config.admin_listen = self.admin_listen.unwrap_or(config.admin_listen);
        config.policy = self.policy;
        config.log.level = self.log_level;
        // No load balancer has to notice that the demo is leaving.
        config.shutdown.delay = Duration::ZERO;
        if let Some(token) = &self.admin_token {
            let token = Secret::new(token).map_err(anyhow::Error::msg);
            config
                .auth
                .admin_token
                .push(token.context("--admin-token")?);
        }
        for (id, engine) in fleet.named() {
            let spec =
                InstanceSpec::new(id.parse()?, engine.config().role, vec![engine.endpoint()]);
            config.instances.push(spec);
        }
        Ok(config)
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let fleet = DemoFleet::start().await?;
    let config = args.config(&fleet)?;
    logging::init(&config.log);
    let router = Router::start(config).await?;
    let (inference, admin) = (connectable(router.inference), connectable(router.admin));
    let (scheduler, draining) = (router.scheduler.clone(), router.draining.clone());

    let show = async {
        let probed = timeout(STARTUP_DEADLINE, all_active(&scheduler)).await;
        probed.context("the simulated engines did not pass their probes")??;
        // A reader that has gone, such as `head`, is no reason to stop serving.
        let _ = io::stdout().write_all(welcome(&args, inference, admin).as_bytes());
        enliven(&args, &fleet, inference).await
    };
    // `until_stopped` goes first, so that signals are handled before anything is printed.
    tokio::select! {
        biased;
        outcome = until_stopped(router) => outcome,
        Some(Err(error)) = draining.run_until_cancelled(show) => Err(error),
    }
}

async fn all_active(scheduler: &Scheduler) -> anyhow::Result<()> {
    let is_ready = |registry: &Registry| {
        (registry.instances()).all(|instance| registry.state_of(instance) == State::Active)
    };
    let mut changes = scheduler.changes();
    while !scheduler.read(is_ready) {
        changes.changed().await?;
    }
    Ok(())
}

async fn enliven(
    args: &Args,
    fleet: &DemoFleet,
    inference: SocketAddr,
) -> anyhow::Result<Infallible> {
    let router = inference.to_string().parse()?;
    tokio::select! {
        never = send_traffic(&router), if args.traffic => Ok(never),
        failed = inject_faults(fleet), if args.faults => failed.context("cannot restart a simulated engine"),
        else => pending().await,
    }
}

/// An address that a client on this machine can use to reach a listener.
fn connectable(listener: SocketAddr) -> SocketAddr {
    match listener {
        _ if !listener.ip().is_unspecified() => listener,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
    }
}

fn welcome(args: &Args, inference: SocketAddr, admin: SocketAddr) -> String {
    let fleet = FLEET_SHAPE
        .map(|(role, count)| format!("{count} {role}"))
        .join(", ");
    let body = serde_json::json!({
        "model": MODEL,
        "messages": [{"role": "user", "content": "Hello"}],
    });
    // A shell would take the brackets of an IPv6 address for a pattern.
    let quote = if inference.is_ipv6() { "'" } else { "" };
    let url = format!("{quote}http://{inference}/v1/chat/completions{quote}");
    let hint = match (args.traffic, args.faults) {
        (false, false) => "For a busy dashboard, run `baton demo --traffic --faults`.",
        (true, false) => "Simulated people are chatting. Add --faults to see engines fail.",
        (false, true) => "An engine fails every few seconds. Add --traffic to see the effect.",
        (true, true) => "Simulated people are chatting, and an engine fails every few seconds.",
    };
    format!(
        "Baton is routing to simulated engines: {fleet}. Try it:\n\n\
         curl {url} -H 'content-type: application/json' -d '{body}'\n\n\
         Dashboard: http://{admin}/\n\n\
         {hint} Ctrl-C stops the demo.\n"
    )
}
