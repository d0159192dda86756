//! `baton calibrate`: measures an engine, and prints its profile.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::stderr;
use crate::{
    fleet::Address,
    sim::{
        calibrate::{STEPS, calibrate},
        replay::LiveTarget,
    },
};

#[derive(clap::Args)]
#[command(after_help = "Example:
  baton calibrate http://127.0.0.1:8000 > profile.toml
  baton replay trace.jsonl --profile profile.toml --best-split 12")]
pub struct Args {
    /// An idle engine that serves whole requests over OpenAI's API
    url: Address,
    /// The model to ask for [default: the first that the engine lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Send this bearer token
    #[arg(long, value_name = "KEY", env = "BATON_CALIBRATE_API_KEY")]
    api_key: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let engine = LiveTarget::connect(args.url.clone(), args.model, args.api_key).await?;
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg:19} {elapsed}")?;
    let bar = ProgressBar::new(STEPS as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let on_step = move |doing| {
        bar.set_message(doing);
        bar.inc(1);
    };
    let calibration = calibrate(&engine, on_step).await;
    let calibration = calibration.with_context(|| format!("cannot calibrate {}", args.url))?;
    for warning in calibration.warnings() {
        stderr::print_line(&format!("warning: {warning}"));
    }
    write!(io::stdout(), "{calibration}").context("cannot print the profile")?;
    Ok(ExitCode::SUCCESS)
}
