//! Replays of a Run that had a governor.

use pvisor_core::{
    Attempt, Outcome, Run,
    governance::{
        Action, ActionKind, GovernanceError,
        authority::{Authority, Completion, Receipt, ReceiptState},
    },
    policy::{ActionRule, Policy},
};
use pvisor_gateway::{
    BoxError, ToolCall, async_trait,
    replay::{Fidelity, Original, Prefix, Replay, ToolOutput, Tools, Warning},
};

use super::*;

/// A harness whose one tool pays an invoice.
struct Payer<'a> {
    authority: &'a Authority,
    attempt: &'a Attempt,
    /// What each idempotency key begins with.
    scope: &'a str,
    paid: &'a AtomicUsize,
}

impl Payer<'_> {
    async fn pay(&self, id: &str, arguments: &str) -> Result<Receipt, GovernanceError> {
        let work =
            || async { Completion::Committed(format!("tx-{}", self.paid.fetch_add(1, Ordering::SeqCst)).into()) };
        let (key, action) = (format!("{}/{id}", self.scope), Action::tool_text("pay", arguments));
        self.authority.perform(self.attempt.gate(), &key, action, work).await
    }
}

#[async_trait]
impl Tools for Payer<'_> {
    async fn call(&mut self, _step: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        Ok(ToolOutput::new(self.pay(call.id, call.arguments).await?.detail.to_string()))
    }
}

const INVOICE: &str = r#"{"invoice":17}"#;

fn paying(id: &str) -> Message {
    Message::new(Role::Assistant, vec![Part::tool_call(id, "pay", INVOICE)])
}

/// Pays the same invoice twice, and is cut off in the middle of paying another.
async fn record(site: &Site, authority: &Authority, paid: &AtomicUsize) -> Prefix {
    let gateway = Gateway::new(Scripted::new([paying("a"), paying("b"), Message::text(Role::Assistant, "Paid.")]));
    let run = Run::builder(site.at("original")).governor(authority.clone()).model(gateway.clone());
    let attempt = run.start().await.unwrap();
    let (payer, mut history) =
        (Payer { authority, attempt: &attempt, scope: "first", paid }, vec![Message::text(Role::User, "Pay.")]);
    for id in ["a", "b"] {
        history.push(gateway.chat("m", &history, &[]).await.unwrap().message);
        let detail = payer.pay(id, INVOICE).await.unwrap().detail;
        history.push(Message::tool_result(id, detail.to_string()));
    }
    gateway.chat("m", &history, &[]).await.unwrap();
    let (begun, has_begun) = tokio::sync::oneshot::channel();
    let work = || async {
        begun.send(()).unwrap();
        std::future::pending().await
    };
    tokio::select! {
        _ = authority.perform(attempt.gate(), "first/cut", Action::tool_text("pay", "{}"), work) => unreachable!(),
        _ = has_begun => {}
    }
    Original::from_bundle(&attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap().whole()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_action_with_a_receipt_returns_that_receipt_whatever_the_database_and_the_key() {
    let (site, paid) = (Site::new(), AtomicUsize::new(0));
    let authority = Authority::open(site.at("first.db")).await.unwrap();
    let prefix = record(&site, &authority, &paid).await;
    assert_eq!((paid.swap(0, Ordering::SeqCst), prefix.warnings()), (2, vec![Warning::Governed]));

    for (case, (is_same_database, scope)) in
        [(true, "first"), (true, "other"), (false, "first"), (false, "other")].into_iter().enumerate()
    {
        let (replay, mut run) = (Replay::new(&prefix), prefix.run(site.at(&case.to_string())));
        let mut authority = authority.clone();
        match is_same_database {
            true => run = run.governor(authority.clone()),
            false => authority = Authority::open(site.at(&format!("{case}.db"))).await.unwrap(),
        }
        let gateway = Gateway::builder().replay(&replay).build().unwrap();
        let attempt = run.model(gateway.clone()).start().await.unwrap();
        let mut payer = Payer { authority: &authority, attempt: &attempt, scope, paid: &paid };
        replay.re_execute(&gateway, &mut payer).await.unwrap();
        assert_eq!(payer.pay("a", INVOICE).await.unwrap(), payer.pay("a", INVOICE).await.unwrap());
        assert!(matches!(payer.pay("a", "[]").await, Err(GovernanceError::KeyReused { .. })), "case {case}");
        let cut = payer.pay("cut", "{}").await.unwrap().state;
        assert!(cut == ReceiptState::Unknown || (is_same_database && cut == ReceiptState::Pending), "{cut}");
        assert_eq!(paid.load(Ordering::SeqCst), 0, "case {case}");

        payer.pay(&format!("new-{case}"), INVOICE).await.unwrap();
        assert_eq!(paid.swap(0, Ordering::SeqCst), 1, "the original did not pay a third time");
        let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
        assert!(Fidelity::from_bundle(&replay, &bundle).unwrap().is_verified(), "case {case}: {}", replay.fidelity());
        let receipts = bundle.records::<Receipt>().unwrap();
        assert_eq!([&receipts[0].detail, &receipts[1].detail], ["tx-0", "tx-1"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reply_that_was_withheld_stays_so_and_rules_hold_for_replayed_calls() {
    let (site, task) = (Site::new(), [Message::text(Role::User, "Pay.")]);
    let never = || Policy::new().rule(ActionRule::never(ActionKind::Tool, "pay"));
    let ask = async |run: Run, gateway: Gateway| {
        let attempt = run.model(gateway.clone()).start().await.unwrap();
        let reply = gateway.chat("m", &task, &[]).await;
        (reply, attempt.finish(Outcome::Failed).await.unwrap())
    };
    let live = || Gateway::builder().upstream(Scripted::new([paying("a")])).build().unwrap();
    let (reply, withheld) = ask(Run::builder(site.at("withheld")).policy(never()), live()).await;
    assert!(matches!(reply, Err(pvisor_gateway::Error::ToolDenied { .. })), "{reply:?}");
    let prefix = Original::from_bundle(&withheld).unwrap().whole();
    let replay = Replay::new(&prefix);
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    let (reply, bundle) = ask(prefix.run(site.at("laxer")).policy(Policy::new()), gateway).await;
    assert!(reply.unwrap_err().to_string().contains("`pay` was denied in the original"));
    assert!(Fidelity::from_bundle(&replay, &bundle).unwrap().is_verified());

    let prefix = Original::from_bundle(&ask(Run::builder(site.at("free")), live()).await.1).unwrap().whole();
    let replay = Replay::new(&prefix);
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    let (reply, bundle) = ask(prefix.run(site.at("stricter")).policy(never()), gateway).await;
    assert!(matches!(reply, Err(pvisor_gateway::Error::ToolDenied { .. })), "{reply:?}");
    assert!(!Fidelity::from_bundle(&replay, &bundle).unwrap().is_verified());
}
