//! A loop that told the model of a denial, and went on.

use pvisor_core::{
    governance::{ActionKind, Gate},
    policy::{ActionRule, Policy},
};
use pvisor_gateway::{
    BoxError, Error, async_trait,
    replay::{ToolOutput, Tools},
};

use super::*;

async fn talk(gateway: &Gateway) -> Vec<Message> {
    let mut history = vec![user("Work.")];
    match gateway.chat("m", &history, &[]).await {
        Err(Error::ToolDenied { messages, .. }) => history.extend(messages),
        other => panic!("{other:?}"),
    }
    history.push(gateway.chat("m", &history, &[]).await.unwrap().message);
    history
}

struct Unused;

#[async_trait]
impl Tools for Unused {
    async fn call(&mut self, _: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        panic!("{call:?} was run")
    }
}

#[tokio::test]
async fn a_denied_call_is_denied_again_in_the_same_words_whatever_the_rules_are_now() {
    let gate = Gate::new(&Policy::new().rule(ActionRule::never(ActionKind::Tool, "shell"))).unwrap();
    let upstream = Scripted::new([call("a", "one"), model("I may not.")]);
    let rig = Rig::new(Gateway::builder().upstream(upstream).gate(gate)).await;
    let said = talk(&rig.gateway).await;
    let original = Original::from_bundle(&rig.seal()).unwrap();

    let replay = Replay::new(&original.whole());
    assert_eq!(talk(&serving(&replay).await.gateway).await, said);
    assert!(replay.fidelity().is_verified(), "{}", replay.fidelity());

    let replay = Replay::new(&original.whole());
    assert_eq!(replay.re_execute(&serving(&replay).await.gateway, &mut Unused).await.unwrap(), said);
    assert!(replay.fidelity().is_verified(), "{}", replay.fidelity());
}
