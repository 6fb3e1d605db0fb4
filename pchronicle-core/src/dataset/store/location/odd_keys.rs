//! Keeps a listing of S3 whole when it has keys that `object_store` cannot name.
//!
//! S3 allows a key such as `a//b` or `../c`, and control characters. `object_store` fails a whole page on one, and
//! cannot ask for it either. Such a key is listed under a stand-in, so that it costs no more than its own object.

use std::sync::LazyLock;

use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use regex::{Captures, Regex};

use super::ODD_KEY_MARK;

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Service(HttpClient);

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "list-type=2"));
        let response = self.0.execute(request).await?;
        if !is_listing || !response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        Ok(HttpResponse::from_parts(head, with_stand_ins(&String::from_utf8_lossy(&body.bytes().await?)).into()))
    }
}

fn with_stand_ins(listing: &str) -> String {
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        let control = r"[[:cntrl:]]|&#(?:x0*(?i:1?[0-9a-f]|7f)|0*(?:[12]?[0-9]|3[01]|127));";
        ["<(Key|Prefix)>([^<]+)", control].map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
    });
    let [element, control] = &*PATTERNS;
    let rewritten = element.replace_all(listing, |found: &Captures<'_>| {
        let key = control.replace_all(&found[2], ODD_KEY_MARK);
        // A folder's marker ends in a slash, which is no fault.
        let (key, end) = key.strip_suffix('/').map_or((&*key, ""), |key| (key, "/"));
        let part = |part| if matches!(part, "" | "." | "..") { [part, ODD_KEY_MARK].concat() } else { part.to_owned() };
        format!("<{}>{}{end}", &found[1], key.split('/').map(part).collect::<Vec<_>>().join("/"))
    });
    rewritten.into_owned()
}
