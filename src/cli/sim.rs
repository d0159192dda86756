//! `baton sim`: one simulated engine.

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use tokio::signal::unix::{SignalKind, signal};

use super::profile_file::read_profile;
use crate::{
    fleet::Role,
    protocol::{DEFAULT_BOOTSTRAP_PORT, Protocol},
    sim::engine::{EngineConfig, MODEL, Profile, SimEngine},
};

#[derive(clap::Args)]
pub struct Args {
    /// The engine's role: encode, prefill, decode or hybrid
    #[arg(long, default_value = "hybrid")]
    role: Role,
    /// How KV moves: vllm-nixl, sglang, vllm-mooncake, vllm-layerwise or trtllm
    #[arg(long, default_value = "vllm-nixl")]
    protocol: Protocol,
    /// Where to listen; port 0 takes any free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// A model to serve; may be repeated
    #[arg(long = "model", value_name = "NAME", default_value = MODEL)]
    models: Vec<String>,
    /// The port over which KV moves [default: 8998 on a vllm-mooncake P, else any free one]
    #[arg(long, value_name = "PORT")]
    bootstrap_port: Option<u16>,
    /// Data-parallel ranks
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: u32,
    /// Prompt tokens computed per second, on each rank
    #[arg(long, value_name = "TOKENS", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    prefill_rate: u32,
    /// The time between two output tokens
    #[arg(long, value_name = "DURATION", default_value = "20ms", value_parser = humantime::parse_duration)]
    token_gap: Duration,
    /// Answer without any delay
    #[arg(long, conflicts_with_all = ["prefill_rate", "token_gap"])]
    instant: bool,
    /// A TOML file of engine speeds and sizes, as `baton calibrate` prints
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prefill_rate", "token_gap", "instant"])]
    profile: Option<PathBuf>,
    /// The size of each rank's prefix cache [default: 524288, or the profile's]
    #[arg(long, value_name = "TOKENS")]
    cache_tokens: Option<usize>,
    /// The size of a second tier of cache, in host memory [default: 0, or the profile's]
    #[arg(long, value_name = "TOKENS")]
    host_cache_tokens: Option<usize>,
    /// Publish KV events on free ports, and say where as vLLM and SGLang do
    #[arg(long)]
    kv_events: bool,
    /// Let a D serve requests that have no hand-off, as vLLM and TensorRT-LLM do
    #[arg(long)]
    serve_alone: bool,
    /// Take either leg, as vLLM does with kv_both and SGLang after a role switch
    #[arg(long)]
    movable: bool,
    /// Serve vLLM's render and derender routes
    #[arg(long)]
    enable_scale_out: bool,
    /// Require this bearer token
    #[arg(long, value_name = "KEY", env = "BATON_SIM_API_KEY")]
    api_key: Option<String>,
}

impl Args {
    /// The engine's speeds, and the size of its cache unless a flag gives it.
    fn timing_and_cache(&self) -> anyhow::Result<(Profile, usize)> {
        let Some(path) = &self.profile else {
            let timing = match self.instant {
                true => Profile::INSTANT,
                false => Profile::gpu(self.prefill_rate, self.token_gap),
            };
            return Ok((timing, EngineConfig::default().cache_tokens));
        };
        let profile = read_profile(path)?;
        profile.validate().map_err(anyhow::Error::msg)?;
        let cache_tokens = profile.capacity(match self.role {
            Role::Decode => profile.kv_tokens,
            _ => profile.cache_tokens,
        });
        Ok((profile, cache_tokens as usize))
    }
}

impl TryFrom<Args> for EngineConfig {
    type Error = anyhow::Error;

    fn try_from(args: Args) -> anyhow::Result<Self> {
        let usual_port = match (args.role, args.protocol) {
            // No route reveals Mooncake's port, so routers look for the default.
            (Role::Prefill, Protocol::VllmMooncake) => DEFAULT_BOOTSTRAP_PORT,
            _ => 0,
        };
        let (timing, cache_tokens) = args.timing_and_cache()?;
        Ok(Self {
            role: args.role,
            protocol: args.protocol,
            models: args.models,
            listen: args.listen,
            bootstrap_port: args.bootstrap_port.unwrap_or(usual_port),
            ranks: args.ranks,
            cache_tokens: args.cache_tokens.unwrap_or(cache_tokens),
            host_cache_tokens: (args.host_cache_tokens)
                .unwrap_or(timing.host_cache_tokens as usize),
            timing,
            kv_events: args.kv_events,
            api_key: args.api_key,
            require_handoff: args.role == Role::Decode && !args.serve_alone && !args.movable,
            movable: args.movable,
            scale_out: args.enable_scale_out,
            ..Self::default()
        })
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    // A container's first process ignores the signals that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    let engine = SimEngine::start(args.try_into()?).await?;
    let EngineConfig { role, protocol, .. } = engine.config();
    println!("Simulated {protocol} {role} engine on {}", engine.url());
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => interrupted?,
        _ = terminate.recv() => {}
    }
    Ok(ExitCode::SUCCESS)
}
