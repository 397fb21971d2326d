//! Requests to the Hub.

use std::io::Read;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{HubSettings, is_hash};
use crate::{Download, Error};

/// Tries at a request that keeps failing in a way that may pass.
pub const ATTEMPTS: u32 = 3;
const REDIRECTS: usize = 5;
const LIST_BYTES: u64 = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

/// A file on the Hub.
pub struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// Its name as a blob: for a large file, its SHA-256.
    pub etag: String,
    pub size: u64,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
}

pub struct Client {
    id: String,
    settings: HubSettings,
    agent: OnceLock<Agent>,
    /// How the first look-up went. If it failed, no other is tried.
    first_contact: OnceLock<Result<(), Error>>,
}

impl Client {
    pub fn new(id: &str, settings: &HubSettings) -> Self {
        Self { id: id.into(), settings: settings.clone(), agent: OnceLock::new(), first_contact: OnceLock::new() }
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.first_contact.get(), Some(Err(_)))
    }

    /// The file's commit, blob name and size, or `None` if there is no such file.
    pub fn look_up(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>, Error> {
        match self.first_contact.get() {
            Some(Err(Error::Network { cause, .. })) => return Err(self.network(file, cause)),
            Some(Err(error)) => return Err(error.clone()),
            _ => {}
        }
        let remote = self.head(revision, file);
        self.first_contact.get_or_init(|| remote.as_ref().map(|_| ()).map_err(Error::clone));
        remote
    }

    /// The commit of `revision`, and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>), Error> {
        const WHAT: &str = "the list of files";
        let (endpoint, encoded) =
            (self.settings.endpoint.trim_end_matches('/'), utf8_percent_encode(revision, SEGMENT));
        let mut response =
            self.send(WHAT, || self.agent().get(format!("{endpoint}/api/models/{}/revision/{encoded}", self.id)))?;
        if !response.status().is_success() {
            return Err(self.refusal(&response, revision, WHAT));
        }
        let body = response
            .body_mut()
            .with_config()
            .limit(LIST_BYTES)
            .read_to_vec()
            .map_err(|error| self.network(WHAT, error))?;
        match serde_json::from_slice(&body) {
            Ok(Listing { sha, siblings }) if is_hash(&sha, 40) => {
                Ok((sha, siblings.into_iter().map(|file| file.rfilename).collect()))
            }
            _ => Err(self.network(WHAT, "the server's answer lacks the Hub's commit or file names")),
        }
    }

    /// The file's bytes, and where in the file they start: at `offset`, or at 0 if the server cannot resume.
    pub fn get(&self, remote: &RemoteFile, offset: u64) -> Result<(impl Read + use<>, u64), Error> {
        let response = self.send(&remote.name, || {
            let request = self.agent().get(self.url(&remote.commit, &remote.name));
            if offset > 0 { request.header("range", format!("bytes={offset}-")) } else { request }
        })?;
        match response.status() {
            StatusCode::OK => Ok((response.into_body().into_reader(), 0)),
            StatusCode::PARTIAL_CONTENT => Ok((response.into_body().into_reader(), offset)),
            _ => Err(self.refusal(&response, &remote.commit, &remote.name)),
        }
    }

    pub fn report(&self, remote: &RemoteFile, done: u64) -> Result<(), Error> {
        let download = Download { file: &remote.name, done, total: remote.size };
        match &self.settings.on_download {
            Some(on_download) if on_download(download).is_break() => Err(Error::Stopped(remote.name.clone())),
            _ => Ok(()),
        }
    }

    pub fn network(&self, file: &str, cause: impl ToString) -> Error {
        Error::Network { model: self.id.clone(), file: file.into(), cause: cause.to_string() }
    }

    /// Follows redirects within the Hub only: the one that leads out to storage carries the headers that we want.
    fn head(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>, Error> {
        let mut url = self.url(revision, file);
        for _ in 0..REDIRECTS {
            let response = self.send(file, || self.agent().head(&url).config().max_redirects(0).build())?;
            let (status, field) = (response.status(), |name: &str| header(&response, name));
            if let Some(path) = field("location").filter(|to| status.is_redirection() && to.starts_with('/')) {
                url = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + path;
                continue;
            }
            if status == StatusCode::NOT_FOUND && matches!(field("x-error-code"), None | Some("EntryNotFound")) {
                return Ok(None);
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(&response, revision, file));
            }
            let etag =
                field("x-linked-etag").or(field("etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let etag = etag.filter(|etag| {
                !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            });
            let size = field("x-linked-size").or(field("content-length")).and_then(|size| size.parse().ok());
            return match (field("x-repo-commit").filter(|commit| is_hash(commit, 40)), etag, size) {
                (Some(commit), Some(etag), Some(size)) => {
                    Ok(Some(RemoteFile { name: file.into(), commit: commit.into(), etag: etag.into(), size }))
                }
                _ => Err(self.network(file, "the server's answer lacks the Hub's commit, ETag or size")),
            };
        }
        Err(self.network(file, "too many redirects"))
    }

    fn send(&self, file: &str, request: impl Fn() -> RequestBuilder<WithoutBody>) -> Result<Response<Body>, Error> {
        let mut attempt = 1;
        loop {
            let request = request().header("accept-encoding", "identity");
            let request = match &self.settings.token {
                Some(token) => request.header("authorization", format!("Bearer {token}")),
                None => request,
            };
            // Errors that quote the address are replaced, because HF_ENDPOINT may hold a password.
            let response = request.call().map_err(|error| match error {
                ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                    self.network(file, "HF_ENDPOINT or the token is malformed")
                }
                error => self.network(file, format!("the Hub cannot be reached ({error})")),
            })?;
            let busy = response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS;
            if !busy || attempt == ATTEMPTS {
                return Ok(response);
            }
            thread::sleep(Duration::from_millis(250) * attempt * attempt);
            attempt += 1;
        }
    }

    fn refusal(&self, response: &Response<Body>, revision: &str, file: &str) -> Error {
        let model = self.id.clone();
        match (header(response, "x-error-code"), response.status()) {
            (Some("RepoNotFound"), _) => Error::NoSuchModel(model),
            (Some("RevisionNotFound"), _) => Error::NoSuchRevision { model, revision: revision.into() },
            (Some("GatedRepo"), _) | (_, StatusCode::FORBIDDEN) => Error::Gated(model),
            (_, StatusCode::UNAUTHORIZED) => Error::NoSuchModel(model),
            (_, status) => self.network(file, format!("the Hub answered {status}")),
        }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let (revision, file) = (utf8_percent_encode(revision, SEGMENT), utf8_percent_encode(file, PATH));
        format!("{}/{}/resolve/{revision}/{file}", self.settings.endpoint.trim_end_matches('/'), self.id)
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
            let config = Agent::config_builder()
                .tls_config(tls.build())
                .user_agent(concat!("monojog/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_per_read(Some(SILENCE_TIMEOUT));
            config.build().into()
        })
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
