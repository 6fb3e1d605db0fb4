//! No body panics the Gateway, and its edits leave valid JSON.
#![no_main]

mod grammar;

use std::sync::LazyLock;

use pvisor_gateway::{
    Body, BoxError, Budget, Call, Gateway, Scripted, Upstream, async_trait, http, tower_service::Service,
};

struct Strict(Scripted);

#[async_trait]
impl Upstream for Strict {
    async fn send(&self, call: Call) -> Result<http::Response<Body>, BoxError> {
        let body = call.request.body();
        // The Gateway lets a control character in a key through, for the provider to judge.
        if body.iter().all(|&byte| byte >= b' ') {
            serde_json::from_slice::<&serde_json::value::RawValue>(body).unwrap();
        }
        self.0.send(call).await
    }
}

static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, rest @ ..] = data else { return };
    let body = match grammar::object(&mut rest.iter().copied(), mode / 32 + 1, 0) {
        _ if mode & 4 == 0 => String::from_utf8_lossy(rest).into_owned(),
        object => object.replacen('{', if object == "{}" { "{" } else { "{\"model\":\"m\"," }, 1),
    };
    let paths = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/models/m:streamGenerateContent?alt=sse"];
    let echo = Strict(Scripted::from_fn(|history| history.last().cloned()));
    let mut gateway =
        Gateway::builder().upstream(echo).alias("*", "other").budget(Budget::new().tokens(5000)).build().unwrap();
    let request = http::Request::post(paths[usize::from(mode % 4)]).header("x-api-key", gateway.token());
    RUNTIME.block_on(async {
        let reply = gateway.call(request.body(body).unwrap()).await.unwrap();
        reply.into_body().bytes().await.unwrap();
    });
});
