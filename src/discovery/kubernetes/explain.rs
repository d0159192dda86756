//! A failed watch, in words that an operator can act on.

use anyhow::anyhow;
use kube::runtime::watcher;

pub(super) fn explain(error: watcher::Error) -> anyhow::Error {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => {
            anyhow!(
                "the API server answered {}: {}",
                status.code,
                status.message
            )
        }
        other => anyhow!(
            "cannot reach the API server: {}",
            anyhow::Error::from(other).root_cause()
        ),
    }
}
