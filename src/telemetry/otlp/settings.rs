//! Where traces go and which are sent, from the standard `OTEL_*` variables and the configuration.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header::CONTENT_TYPE, uri::PathAndQuery};
use percent_encoding::percent_decode_str;

use crate::{
    fleet::Address,
    telemetry::{TelemetryConfig, TelemetryError, trace::Sampler},
};

const TRACES_PATH: &str = "/v1/traces";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct OtlpSettings {
    pub address: Address,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub resource: Vec<(String, String)>,
    pub sampler: Sampler,
}

/// Looks a variable up. One that is blank counts as unset.
struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn get(&self, name: &str) -> Option<String> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    fn word(&self, name: &str) -> Option<String> {
        self.get(name).map(|word| word.to_ascii_lowercase())
    }

    /// The setting for traces, or else the one for every signal.
    fn exporter(&self, setting: &str) -> Option<String> {
        let for_traces = self.get(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"));
        for_traces.or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{setting}")))
    }

    fn traces_url(&self, config: &TelemetryConfig) -> Option<String> {
        self.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| {
            let base = self
                .get("OTEL_EXPORTER_OTLP_ENDPOINT")
                .or_else(|| config.otlp_endpoint.clone())?;
            let base = base
                .trim()
                .trim_end_matches('/')
                .trim_end_matches(TRACES_PATH);
            (!base.is_empty()).then(|| format!("{base}{TRACES_PATH}"))
        })
    }

    fn headers(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in pairs(self.exporter("HEADERS"))? {
            let name = HeaderName::try_from(name).ok()?;
            headers.append(name, HeaderValue::try_from(value).ok()?);
        }
        headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-protobuf"),
        );
        Some(headers)
    }

    fn timeout(&self) -> Option<Duration> {
        match self.exporter("TIMEOUT") {
            Some(millis) => millis.parse::<u32>().ok().map(|millis| match millis {
                0 => DEFAULT_TIMEOUT,
                _ => Duration::from_millis(millis.into()),
            }),
            None => Some(DEFAULT_TIMEOUT),
        }
    }

    fn resource(&self) -> Option<Vec<(String, String)>> {
        let mut resource = std::collections::BTreeMap::from([
            ("service.name".to_owned(), "baton".to_owned()),
            (
                "service.version".to_owned(),
                env!("CARGO_PKG_VERSION").to_owned(),
            ),
        ]);
        resource.extend(pairs(self.get("OTEL_RESOURCE_ATTRIBUTES"))?);
        resource.extend(
            self.get("OTEL_SERVICE_NAME")
                .map(|name| ("service.name".to_owned(), name)),
        );
        Some(resource.into_iter().collect())
    }

    fn sampler(&self, config: &TelemetryConfig) -> Option<Sampler> {
        let name = self.word("OTEL_TRACES_SAMPLER");
        let name = name.as_deref().unwrap_or("parentbased_traceidratio");
        let ratio = match (
            name.trim_start_matches("parentbased_"),
            self.get("OTEL_TRACES_SAMPLER_ARG"),
        ) {
            ("always_on", _) => 1.0,
            ("always_off", _) => 0.0,
            ("traceidratio", Some(ratio)) => ratio.parse().ok()?,
            ("traceidratio", None) => config.trace_ratio,
            _ => return None,
        };
        let follows_parent = name.starts_with("parentbased_");
        (0.0..=1.0).contains(&ratio).then_some(Sampler {
            follows_parent,
            ratio,
        })
    }
}

impl OtlpSettings {
    /// `None` when tracing is off. Errors never quote a value, since headers hold secrets.
    pub fn read(
        config: &TelemetryConfig,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, TelemetryError> {
        let variables = Variables(variable);
        let is_disabled = variables
            .word("OTEL_SDK_DISABLED")
            .is_some_and(|word| word == "true")
            || variables
                .word("OTEL_TRACES_EXPORTER")
                .is_some_and(|names| !names.contains("otlp"));
        let Some(url) = variables.traces_url(config).filter(|_| !is_disabled) else {
            return Ok(None);
        };
        let bad = |name, expected| TelemetryError::BadValue { name, expected };
        if variables
            .exporter("PROTOCOL")
            .is_some_and(|name| !name.eq_ignore_ascii_case("http/protobuf"))
        {
            return Err(bad(
                "OTEL_EXPORTER_OTLP_PROTOCOL",
                "http/protobuf, the only one that Baton speaks",
            ));
        }
        let (address, path) = split(&url).ok_or(bad(
            "telemetry.otlp_endpoint or OTEL_EXPORTER_OTLP_ENDPOINT",
            "a URL such as http://localhost:4318",
        ))?;
        let listed = "name=value pairs with commas between";
        Ok(Some(Self {
            address,
            path,
            headers: variables.headers().ok_or(bad("OTEL_EXPORTER_OTLP_HEADERS", listed))?,
            timeout: variables.timeout().ok_or(bad("OTEL_EXPORTER_OTLP_TIMEOUT", "a number of milliseconds"))?,
            resource: variables.resource().ok_or(bad("OTEL_RESOURCE_ATTRIBUTES", listed))?,
            sampler: variables.sampler(config).ok_or(bad(
                "OTEL_TRACES_SAMPLER or OTEL_TRACES_SAMPLER_ARG",
                "always_on, always_off, traceidratio or their parentbased_ forms, and a ratio from 0 to 1",
            ))?,
        }))
    }
}

fn split(url: &str) -> Option<(Address, PathAndQuery)> {
    let uri: Uri = match url.contains("://") {
        true => url.parse().ok()?,
        false => format!("http://{url}").parse().ok()?,
    };
    let address = format!("{}://{}", uri.scheme()?, uri.authority()?)
        .parse()
        .ok()?;
    Some((address, uri.path_and_query()?.clone()))
}

/// Reads `a=1,b=two%20words`.
fn pairs(list: Option<String>) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| {
        Some(
            percent_decode_str(text.trim())
                .decode_utf8()
                .ok()?
                .into_owned(),
        )
    };
    let list = list.unwrap_or_default();
    let items = list.split(',').filter(|item| !item.trim().is_empty());
    items
        .map(|item| {
            let (name, value) = item.split_once('=')?;
            decode(name).zip(decode(value))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: (&str, &str) = (
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        "https://collector.test/otlp/",
    );

    fn read(variables: &[(&str, &str)]) -> Result<Option<OtlpSettings>, TelemetryError> {
        OtlpSettings::read(&TelemetryConfig::default(), |wanted| {
            let found = variables.iter().find(|(name, _)| *name == wanted);
            found.map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn tracing_is_off_without_an_endpoint_or_when_disabled() {
        assert!(read(&[]).unwrap().is_none());
        assert!(
            read(&[ENDPOINT, ("OTEL_SDK_DISABLED", "TRUE")])
                .unwrap()
                .is_none()
        );
        assert!(
            read(&[ENDPOINT, ("OTEL_TRACES_EXPORTER", "none")])
                .unwrap()
                .is_none()
        );
    }

    #[test]
    fn the_standard_variables_are_honoured() {
        let headers = (
            "OTEL_EXPORTER_OTLP_HEADERS",
            "Authorization=Basic%20YQ==, x-team=ml",
        );
        let sampler = ("OTEL_TRACES_SAMPLER_ARG", "0.25");
        let settings = read(&[ENDPOINT, headers, sampler, ("OTEL_SERVICE_NAME", "edge")])
            .unwrap()
            .unwrap();

        assert_eq!(settings.address.to_string(), "https://collector.test:443");
        assert_eq!(settings.path, "/otlp/v1/traces");
        assert_eq!(settings.headers["authorization"], "Basic YQ==");
        assert_eq!(settings.sampler.ratio, 0.25);
        assert!(
            settings
                .resource
                .contains(&("service.name".into(), "edge".into()))
        );
    }

    #[test]
    fn the_endpoint_for_traces_is_used_as_written() {
        let exact = (
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            "http://collector.test:9/in",
        );
        assert_eq!(read(&[ENDPOINT, exact]).unwrap().unwrap().path, "/in");
    }

    #[test]
    fn a_bad_variable_is_named_but_not_quoted() {
        for (name, value) in [
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "s3cret"),
            ("OTEL_TRACES_SAMPLER_ARG", "7"),
        ] {
            let error = read(&[ENDPOINT, (name, value)]).err().unwrap().to_string();
            assert!(error.contains(name) && !error.contains(value), "{error}");
        }
    }
}
