//! The shape of a policy file. Its comments become the descriptions in the JSON Schema.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use bundle::{Dimension, Level};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use toml::{Spanned, Value};

use crate::{
    governance::{ActionKind, TripMode},
    policy::{Secrets, Verdict},
};

/// What a Run may see, change, consume and do.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "pVisor policy")]
pub(super) struct Document {
    /// The version of this format.
    #[schemars(range(min = 1, max = 1))]
    #[allow(dead_code, reason = "it is read before the rest, whose shape depends on it")]
    version: Option<u64>,
    pub(super) files: FilesTable,
    pub(super) network: Option<NetworkTable>,
    pub(super) limits: LimitsTable,
    pub(super) budget: BudgetTable,
    /// The weakest Evidence with which a Run is admitted.
    #[schemars(schema_with = "requirements")]
    pub(super) require: BTreeMap<Dimension, Level>,
    /// The verdict on an action that no rule matches.
    #[schemars(schema_with = "verdicts")]
    pub(super) otherwise: BTreeMap<ActionKind, Verdict>,
    pub(super) approval: ApprovalTable,
    /// When the breaker trips by itself.
    #[schemars(with = "Vec<BreakerEntry>")]
    pub(super) breaker: Vec<Spanned<BreakerEntry>>,
    /// Rules on command lines.
    #[schemars(with = "Vec<RuleEntry>")]
    pub(super) command: Vec<Spanned<RuleEntry>>,
    /// Rules on destinations. Those that allow or ask also open the network to them.
    #[schemars(with = "Vec<RuleEntry>")]
    pub(super) connection: Vec<Spanned<RuleEntry>>,
    /// Rules on the names of models.
    #[schemars(with = "Vec<RuleEntry>")]
    pub(super) model: Vec<Spanned<RuleEntry>>,
    /// Rules on the names and arguments of tools.
    #[schemars(with = "Vec<RuleEntry>")]
    pub(super) tool: Vec<Spanned<RuleEntry>>,
    /// Rules on the paths that an apply writes.
    #[schemars(with = "Vec<RuleEntry>")]
    pub(super) apply: Vec<Spanned<RuleEntry>>,
}

/// What the Run sees of the host.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct FilesTable {
    /// Shown read-only. A relative path starts at this file's folder.
    #[schemars(with = "Vec<PathBuf>")]
    pub(super) read: Vec<Spanned<PathBuf>>,
    /// Changed directly, not staged. A relative path starts at this file's folder.
    #[schemars(with = "Vec<PathBuf>")]
    pub(super) write_through: Vec<Spanned<PathBuf>>,
    /// Never readable. A relative path is in the workspace.
    #[schemars(with = "Vec<PathBuf>")]
    pub(super) hide: Vec<Spanned<PathBuf>>,
    /// Never changed. A relative path is in the workspace.
    #[schemars(with = "Vec<PathBuf>")]
    pub(super) read_only: Vec<Spanned<PathBuf>>,
    /// The kinds of secret that are not hidden.
    pub(super) show: Vec<Secrets>,
    /// Admit a Run that can read a hidden file through git's history.
    pub(super) accept_git_history: bool,
    /// Refuse the Run unless the workspace is at its real path and /tmp is private.
    pub(super) real_paths: bool,
}

/// Which connections may cross the boundary.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NetworkTable {
    /// Each is a host, *.host, IP address or CIDR block, with an optional :port.
    #[schemars(with = "Vec<String>")]
    pub(super) allow: Vec<Spanned<String>>,
    /// Refused, whatever allows it.
    #[schemars(with = "Vec<String>")]
    pub(super) never: Vec<Spanned<String>>,
    /// Names that are pinned to an address.
    #[schemars(with = "BTreeMap<String, IpAddr>")]
    pub(super) resolve: BTreeMap<String, Spanned<IpAddr>>,
    /// Ports of the host's loopback that are reachable inside.
    #[schemars(with = "Vec<std::num::NonZeroU16>")]
    pub(super) forward: Vec<Spanned<u16>>,
    /// Ports inside that are reachable on the host's loopback.
    #[schemars(with = "Vec<std::num::NonZeroU16>")]
    pub(super) expose: Vec<Spanned<u16>>,
    /// The bandwidth of all connections together.
    pub(super) bytes_per_second: Option<u64>,
    /// The bytes that may cross in the whole Attempt.
    pub(super) total_bytes: Option<u64>,
    /// How many connections may be open at once.
    pub(super) open_connections: Option<u64>,
}

/// What the Run may consume.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitsTable {
    /// Wall-clock time.
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub(super) seconds: Option<Spanned<f64>>,
    /// Memory, for all processes together.
    pub(super) memory_bytes: Option<u64>,
    /// Processes and threads at one time.
    pub(super) processes: Option<u64>,
    /// Processor time, for all processes together.
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub(super) cpu_seconds: Option<Spanned<f64>>,
    /// How many processors' worth of time the Run gets.
    #[schemars(with = "Option<f64>", range(min = 0.01))]
    pub(super) cpus: Option<Spanned<f64>>,
    /// The size of the staged changes.
    pub(super) staged_bytes: Option<u64>,
    /// A delegated cgroup v2 folder in which to make the Run's own.
    pub(super) cgroup: Option<PathBuf>,
}

/// What the Run may spend on model calls.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct BudgetTable {
    /// Input and output tokens, cached ones included.
    pub(super) tokens: Option<u64>,
    /// US dollars. A model without a price is then refused.
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub(super) cost_usd: Option<Spanned<f64>>,
    /// Calls that spend tokens.
    pub(super) calls: Option<u64>,
}

/// How requests for approval are handled.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ApprovalTable {
    /// How long a request stays open before it becomes a denial. The default is 900.
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub(super) seconds: Option<Spanned<f64>>,
    /// Demand an approver other than the requester, for every request.
    pub(super) other_approver: bool,
}

/// One threshold, with exactly one of tokens, cost_usd and denials.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("oneOf" = [{"required": ["tokens"]}, {"required": ["cost_usd"]}, {"required": ["denials"]}]))]
pub(super) struct BreakerEntry {
    /// Trip at this many tokens.
    pub(super) tokens: Option<u64>,
    /// Trip at this cost.
    pub(super) cost_usd: Option<f64>,
    /// Trip at this many denials.
    pub(super) denials: Option<u64>,
    /// Count only what is this recent.
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub(super) within_seconds: Option<Spanned<f64>>,
    /// What becomes of live Runs. The default is to pause them.
    #[schemars(schema_with = "modes")]
    pub(super) mode: Option<TripMode>,
    /// Count and stop all the tenant's Runs together. Only a governor's policy can.
    pub(super) whole_tenant: bool,
}

/// One rule, with exactly one of allow, ask and never.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("oneOf" = [{"required": ["allow"]}, {"required": ["ask"]}, {"required": ["never"]}]))]
pub(super) struct RuleEntry {
    /// The pattern of what goes ahead.
    #[schemars(with = "Option<String>")]
    pub(super) allow: Option<Spanned<String>>,
    /// The pattern of what waits for an approver.
    #[schemars(with = "Option<String>")]
    pub(super) ask: Option<Spanned<String>>,
    /// The pattern of what is refused.
    #[schemars(with = "Option<String>")]
    pub(super) never: Option<Spanned<String>>,
    /// The rule's name in decisions and in the audit chain.
    pub(super) id: Option<String>,
    /// Conditions on arguments, all of which must hold.
    #[schemars(schema_with = "conditions")]
    pub(super) arguments: BTreeMap<String, Spanned<Value>>,
    /// When the rule ends.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub(super) expires: Option<Spanned<Value>>,
    /// Demand an approver other than the requester.
    pub(super) other_approver: bool,
}

fn requirements(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "propertyNames": {"enum": ["file_read", "file_write", "network", "process", "credentials", "model"]},
        "additionalProperties": {"enum": ["declared", "mediated", "enforced"]},
    })
}

fn verdicts(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "propertyNames": {"enum": ActionKind::ALL},
        "additionalProperties": {"enum": [Verdict::Allow, Verdict::Ask, Verdict::Never]},
    })
}

fn modes(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"enum": [TripMode::Pause, TripMode::End]})
}

fn conditions(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "additionalProperties": {"anyOf": [
            {"type": ["string", "boolean"]},
            {"type": "array", "items": {"type": "string"}, "minItems": 1},
            {
                "type": "object",
                "properties": {"above": {"type": "number"}, "at_most": {"type": "number"}},
                "additionalProperties": false,
                "minProperties": 1,
            },
        ]},
    })
}
