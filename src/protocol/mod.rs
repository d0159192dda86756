//! What engines expect on the wire.

mod name;
mod prompt;
mod route;
mod usage;

pub use name::{Engine, Protocol};
pub use prompt::PromptPart;
pub use route::Route;
pub use usage::Usage;
