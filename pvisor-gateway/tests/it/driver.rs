//! The Gateway as a Run's driver, on the host's loopback.

use std::sync::Arc;

use bundle::{
    EffectState, Identity, Level, Outcome, Recorder,
    exchange::{Decoder, Ending, Exchange},
};
use pvisor_core::driver::{Attached, BoxError, Context, HostLoopback, ModelDriver};
use pvisor_gateway::{Api, Error, Gateway, tower_service::Service};
use tokio::join;

use crate::harness::*;

fn context(folder: &tempfile::TempDir, name: &str) -> Context {
    Context::new(Recorder::create(folder.path().join(name), Identity::new()).unwrap())
}

async fn attach(gateway: &Gateway, context: &Context) -> Result<Attached, BoxError> {
    gateway.attach(context.clone(), Arc::new(HostLoopback::new())).await
}

/// Calls as a command would, from the variables alone.
async fn call(attached: &Attached) -> Answer {
    let variable = |name: &str| attached.get_env(name).unwrap().to_owned();
    let url: http::Uri = (variable("OPENAI_BASE_URL") + "/chat/completions").parse().unwrap();
    let request =
        http::Request::post(url.path()).header("authorization", format!("Bearer {}", variable("OPENAI_API_KEY")));
    Answer::of(
        send(url.authority().unwrap().as_str().parse().unwrap(), request.body(hi().to_string().into()).unwrap()).await,
    )
    .await
}

#[tokio::test]
async fn commands_get_the_token_and_their_calls_are_effects_across_a_rewind() {
    let (folder, provider) = (tempfile::tempdir().unwrap(), Provider::new().await);
    let (gateway, context) = (Gateway::new(provider.upstream()), context(&folder, "bundle"));
    let mut effects = context.effects();
    let first = attach(&gateway, &context).await.unwrap();
    assert!(first.variables().all(|(_, value)| !value.contains(KEY)));
    assert_eq!(
        first.get_claim(bundle::Dimension::Model).unwrap().level,
        Level::Mediated,
        "the host's network has other routes"
    );
    join!(call(&first), provider.answer(chat_reply("x", 1, 2)));
    first.service().stop().await.unwrap();

    let second = attach(&gateway, &context).await.unwrap();
    drop(first);
    join!(call(&second), provider.answer(chat_reply("x", 1, 2)));
    for _ in 0..2 {
        let effect = soon(effects.recv()).await.unwrap();
        assert_eq!(
            (effect.action.as_str(), effect.target.as_str(), effect.state),
            ("generate", "m", EffectState::Performed)
        );
        assert_eq!(effect.detail["tokens"], 3);
    }
    second.service().stop().await.unwrap();
    let (bundle, mut messages) = (context.recorder().clone().seal(Outcome::Succeeded).unwrap(), Decoder::new());
    let exchanges = bundle.records::<Exchange>().unwrap().into_iter();
    assert!(exchanges.map(|exchange| messages.decode(exchange.dialogue.unwrap().messages).unwrap().len()).eq([2, 2]));
}

#[tokio::test]
async fn stopping_cancels_and_records_the_calls_in_flight_even_if_nobody_reads_them() {
    let (folder, provider) = (tempfile::tempdir().unwrap(), Provider::new().await);
    let (gateway, context) = (Gateway::new(provider.upstream()), context(&folder, "bundle"));
    let attached = attach(&gateway, &context).await.unwrap();
    let request = http::Request::post(CHAT).header("x-api-key", gateway.token());
    let (unread, mut streaming) =
        join!(gateway.clone().call(request.body(call_of(Api::Chat, true).1.to_string()).unwrap()), async {
            let mut asked = provider.next().await;
            asked.begin_stream().await;
            asked
        });
    let (waiting, mut silent) = join!(gateway.chat("m", &[], &[]), async {
        let asked = provider.next().await;
        attached.service().stop().await.unwrap();
        asked
    });
    join!(streaming.assert_hung_up(), silent.assert_hung_up());
    for error in [waiting.unwrap_err(), gateway.chat("m", &[], &[]).await.unwrap_err()] {
        assert!(error.to_string().contains("the Attempt has ended"));
    }
    assert!(unread.unwrap().into_body().bytes().await.is_err());
    let exchanges = context.recorder().clone().seal(Outcome::Cancelled).unwrap().records::<Exchange>().unwrap();
    assert_eq!(exchanges.iter().map(|exchange| exchange.ending).collect::<Vec<_>>(), [Ending::Incomplete; 2]);
}

#[tokio::test]
async fn a_gateway_serves_the_attempts_of_one_run_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (gateway, first) = (Gateway::new(always("x")), context(&folder, "first"));
    let attached = attach(&gateway, &first).await.unwrap();
    assert_eq!(call(&attached).await.status, 200);
    drop(attached);
    let error = attach(&gateway, &context(&folder, "other")).await.err().unwrap();
    assert!(matches!(error.downcast_ref(), Some(Error::OtherRun { .. })));

    let interrupted = first.recorder().clone().seal(Outcome::Interrupted).unwrap();
    let retry = Context::new(Recorder::retry(folder.path().join("retry"), &interrupted).unwrap());
    let attached = attach(&gateway, &retry).await.unwrap();
    assert_eq!((call(&attached).await.status, gateway.spent().calls), (200, 2));
    drop(attached);
    let exchange = retry.recorder().clone().seal(Outcome::Succeeded).unwrap().records::<Exchange>().unwrap().remove(0);
    assert!(Decoder::new().decode(exchange.dialogue.unwrap().messages).is_ok(), "it needs nothing of the first Bundle");
}
