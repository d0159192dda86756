//! The layer that lets web pages of the listed origins call the inference listener.

use std::time::Duration;

use http::{HeaderValue, Method};
use serde::Deserialize;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};
use url::Url;

/// The longest that Chromium remembers a preflight.
const PREFLIGHT_LIFE: Duration = Duration::from_secs(7200);

/// An origin as browsers write it, or `*`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CorsOrigin(HeaderValue);

impl TryFrom<String> for CorsOrigin {
    type Error = &'static str;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        let is_bare = |url: &Url| {
            matches!(url.path(), "" | "/")
                && url.query().is_none()
                && url.username().is_empty()
                && url.host_str().is_some_and(|host| !host.contains('*'))
        };
        let origin = match written.trim() {
            "*" => Some("*".into()),
            text => (Url::parse(text).ok().filter(is_bare))
                .map(|url| format!("{}://{}", url.scheme(), url.authority())),
        };
        let value = origin.and_then(|origin: String| origin.try_into().ok());
        value.map(Self).ok_or(
            "expected an origin with no path or wildcard, such as \"https://chat.example.com\", or \"*\" alone",
        )
    }
}

/// `None` if no origin is listed.
pub fn layer(origins: &[CorsOrigin]) -> Option<CorsLayer> {
    let listed = origins.iter().map(|origin| origin.0.clone());
    let allowed = match origins {
        [] => return None,
        _ if listed.clone().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(listed),
    };
    let layer = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // A wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(PREFLIGHT_LIFE);
    Some(layer)
}
