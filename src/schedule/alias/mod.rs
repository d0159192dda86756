//! Aliases: names that stand for one or more models, each with a weight.

mod table;
mod target;
mod weights;

pub use table::{Alias, AliasChange, Aliases};
pub use target::AliasTarget;
pub use weights::{AliasError, Weights, check_alias};
