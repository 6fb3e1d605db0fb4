//! The staged changes as Effects of the Bundle.

use std::collections::BTreeMap;

use bundle::{Dimension, Effect, EffectState};

use crate::{
    Result,
    contents::Contents,
    git::Place,
    history::State,
    node::Node,
    path::Key,
    printable,
    record::Setup,
    review::Outline,
    survey::{Item, Survey},
};

/// The member of an Effect's detail that holds the model turn.
const TURN: &str = "turn";

/// The target of the Effect that stands for a change. All of git's own files share their folder's.
pub(crate) fn target(setup: &Setup, key: &Key, after: Option<&Node>) -> String {
    let place = Place::of(setup, key).filter(|place| after.is_none_or(|node| place.flag(node).is_none()));
    printable::unicode(&setup.shown(place.as_ref().map_or(key, |place| &place.repository)))
}

pub(crate) fn staged(setup: &Setup, state: &State, contents: &Contents) -> Result<Vec<Effect>> {
    let survey = Survey { items: Item::all_of(state).collect(), done: Vec::new() };
    let outline = Outline::of(setup, &survey, contents)?;
    let effect = |action: String, item: &Item| {
        let target = target(setup, &item.key, item.after.as_ref());
        let mut effect = Effect::new(Dimension::FileWrite, action, target, EffectState::Staged);
        effect.tool_call_id.clone_from(&item.tool_call_id);
        effect.detail.extend(item.turn.map(|turn| (TURN.to_owned(), turn.into())));
        effect
    };
    let mut effects = Vec::new();
    for row in &outline.rows {
        let mut effect = effect(row.kind().to_string(), row.item);
        effect.content = row.item.after.as_ref().and_then(Node::blob).map(|blob| blob.digest);
        effect = match &row.item.after {
            Some(Node::File { mode, .. }) if mode & 0o100 != 0 => effect.with("executable", true),
            Some(Node::Link { target }) => effect.with("link", printable::unicode(target.as_path())),
            _ => effect,
        };
        effects.push(match row.from {
            Some(from) => effect.with("from", printable::unicode(&setup.shown(&from.key))),
            None => effect,
        });
    }
    let mut git = BTreeMap::<String, Effect>::new();
    for item in outline.repositories.values().flatten() {
        let effect = effect("modified".to_owned(), item);
        let shared = git.entry(effect.target.clone()).or_insert_with(|| effect.clone());
        shared.tool_call_id.take_if(|call| Some(&*call) != effect.tool_call_id.as_ref());
        if shared.detail.get(TURN) != effect.detail.get(TURN) {
            shared.detail.remove(TURN);
        }
    }
    effects.extend(git.into_values());
    Ok(effects)
}
