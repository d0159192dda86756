//! Planning from one's own traffic: recording it, reading traces, and calibrating an engine.

mod calibrating;
mod formats;
mod recording;
