//! Turns arguments and configuration into valid types, and wires the router together.

mod calibrate;
mod check;
mod completions;
mod config;
mod credentials;
mod demo;
mod listen;
mod logging;
mod ports;
mod profile_file;
mod reload;
mod replay;
mod router;
mod serve;
mod sim;
mod status;
mod stderr;
mod succession;
mod terminal;
mod text_file;

use std::{io, process::ExitCode, thread};

use clap::{CommandFactory, Parser, Subcommand};
use tokio::runtime::{Builder, Runtime};

pub use self::{
    config::{Config, ConfigArgs, Secret},
    credentials::engine_client,
    router::Router,
};

/// A router for LLM fleets that run prefill and decode on separate GPUs.
#[derive(Parser)]
#[command(name = "baton", version, max_term_width = 100)]
#[command(after_help = "Start with `baton demo`, which needs no GPU.")]
// Help would otherwise print the values of variables, and some are secrets.
#[command(mut_subcommands = |command| command.mut_args(|arg| arg.hide_env_values(true)))]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the router
    Serve(serve::Args),
    /// Run the router with a simulated fleet, and print a request to try
    Demo(demo::Args),
    /// Validate a configuration, then send a request through each pair and verify its hand-off
    Check(check::Args),
    /// Show a running router's fleet, figures and findings
    Status(status::Args),
    /// Replay a trace against a URL, or against simulated fleets in virtual time
    Replay(replay::Args),
    /// Measure an engine, and print a profile for `replay` and `sim`
    Calibrate(calibrate::Args),
    /// Run one simulated engine, to try a deployment without a GPU
    Sim(sim::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(args) => serve::run(args).await,
            Self::Demo(args) => demo::run(args).await,
            Self::Check(args) => check::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Replay(args) => replay::run(args).await,
            Self::Calibrate(args) => calibrate::run(args).await,
            Self::Sim(args) => sim::run(args).await,
            Self::Completions(args) => completions::run(args, Cli::command()),
        }
    }
}

/// Parses the command line and runs the command.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let _flushed_on_exit = stderr::start().expect("a process can start its first thread");
    run(command).unwrap_or_else(|error| {
        stderr::print_line(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    // A stream holds up to three descriptors, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        stderr::print_line(&format!(
            "warning: cannot raise the limit on open files: {error}"
        ));
    }
    let runtime = runtime()?;
    let outcome = runtime.block_on(command.run());
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// On one core, work stealing is all cost.
fn runtime() -> io::Result<Runtime> {
    let mut builder = match thread::available_parallelism().map_or(1, usize::from) {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder.enable_all().build()
}
