//! Which endpoints a request should get. Nothing here changes a load.

pub mod candidates;
mod cost;
mod elastic;
pub mod models;
mod partners;
mod pick;
mod pins;
pub mod policy;
pub mod request;
pub mod room;
mod selection;
mod sessions;
pub mod shortlist;
pub mod side_legs;
pub mod split;
