//! Serves the dashboard, whose files are part of the binary and hold no data.

use axum::{Router, http::header, routing::get};

use super::state::AdminState;

/// The page may load its own files and call its own listener. No string may become markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct File {
    path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

macro_rules! files {
    ($($content_type:literal: $($name:literal),+;)+) => {
        &[$($(File {
            path: concat!("/dashboard/", $name),
            content_type: $content_type,
            text: include_str!(concat!("page/", $name)),
        }),+),+]
    };
}

const PAGE: File = File {
    path: "/",
    content_type: "text/html; charset=utf-8",
    text: include_str!("page/index.html"),
};

const ASSETS: &[File] = files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "fleet.css", "layout.css", "requests.css", "theme.css";
    "text/javascript; charset=utf-8":
        "actions.js", "aliases.js", "api.js", "chart.js", "consequences.js", "dom.js", "filters.js",
        "fleet.js", "format.js", "instance-panel.js", "main.js", "notices.js", "overview.js",
        "pools.js", "presses.js", "prompts.js", "refresh.js", "request-panel.js", "request-row.js",
        "requests.js", "settings.js", "states.js", "tenants.js", "theme.js", "waterfall.js";
};

pub fn routes() -> Router<AdminState> {
    let files = [&PAGE].into_iter().chain(ASSETS);
    files.fold(Router::new(), |router, file| {
        let headers = [
            (header::CONTENT_TYPE, file.content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, no browser may mix old modules with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(file.path, get((headers, file.text)))
    })
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs};

    use super::*;

    #[test]
    fn every_file_that_the_page_can_load_is_embedded() {
        let folder = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/src/server/admin/dashboard/page"
        );
        let on_disk: BTreeSet<String> = fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| {
                [".css", ".js", ".svg"]
                    .iter()
                    .any(|kind| name.ends_with(kind))
            })
            .map(|name| format!("/dashboard/{name}"))
            .collect();

        let embedded = ASSETS.iter().map(|file| file.path.to_owned()).collect();

        assert_eq!(on_disk, embedded);
    }
}
