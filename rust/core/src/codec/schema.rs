//! The decoder's table of messages. tests/protocol/test_wire_keys.py holds it to proto/sdcp.cddl.

use Type::{Array, Bool, Bytes, Contract, Int, Ladder, Map, NonEmpty, Prompt, Reply, Sized, Text};

/// What a member's value may be.
pub enum Type {
    /// Inclusive bounds.
    Uint(u64, u64),
    Int,
    Ladder,
    Bool,
    Text,
    Bytes,
    Sized(usize),
    Array(&'static Type),
    NonEmpty(&'static Type),
    Map(&'static Rule),
    /// Closed to unknown keys at every depth (section 4.1).
    Contract,
    /// Tokens, or a reference to them.
    Prompt,
    /// A verdict or a refusal.
    Reply,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Required,
    Optional,
    /// A map has all such members or none.
    Together,
}

/// One key of a map.
pub struct Member {
    pub key: &'static str,
    pub presence: Presence,
    pub value: Type,
}

/// One map of the CDDL.
pub struct Rule {
    pub members: &'static [Member],
}

macro_rules! rules {
    (@presence) => { Presence::Required };
    (@presence ?) => { Presence::Optional };
    (@presence &) => { Presence::Together };
    ($($name:ident { $($([$mark:tt])? $key:ident: $value:expr),* $(,)? })*) => {
        $(
            pub static $name: Rule = Rule {
                members: &[$(Member {
                    key: stringify!($key),
                    presence: rules!(@presence $($mark)?),
                    value: $value,
                }),*],
            };
            // The decoder notes the members it has seen in one word.
            const _: () = assert!([$(stringify!($key)),*].len() <= u64::BITS as usize);
        )*
        pub static RULES: &[&Rule] = &[$(&$name),*];
    };
}

const UINT: Type = Type::Uint(0, u64::MAX);
const PERCENT: Type = Type::Uint(0, 100);
const MILLI: Type = Type::Uint(0, 1000);
const UINTS: Type = Array(&UINT);
const TEXTS: Type = Array(&Text);
const HASH: Type = Sized(32);
const SESSION: Type = Sized(16);

rules! {
    SAMPLING { [?] temperature_milli: UINT, [?] top_k: UINT, [?] top_p_milli: MILLI, [?] seed: UINT }
    CONTRACT {
        target: HASH, tokenizer: HASH, [?] drafters: NonEmpty(&HASH), rule: UINT,
        [?] sampling: Map(&SAMPLING), m_max: Type::Uint(1, 64), max_new: UINT, stop: UINTS,
        low_rounds: Type::Uint(1, u64::MAX), [?] low_ratio: PERCENT, fallback: NonEmpty(&Ladder),
        [?] self_load: PERCENT, [?] self_max: UINT, [?] scope: Sized(16),
    }
    OPTIONS {
        [?] presence_milli: Int, [?] frequency_milli: Int, [?] bias_tokens: UINTS,
        [?] bias_milli: Array(&Int), [?] logprobs: UINT, [?] grammar: Text,
        [?] repetition_milli: Type::Uint(1, u64::MAX), [?] min_p_micro: Type::Uint(0, 1_000_000),
        [?] min_tokens: UINT, [?] bad_words: Array(&NonEmpty(&UINT)),
        [?] allowed_tokens: NonEmpty(&UINT), [?] thinking: Map(&THINKING),
        [?] prompt_logprobs: UINT,
    }
    THINKING {
        budget: UINT, opened: Bool, open: Text, close: Text, start: UINTS, end: NonEmpty(&UINT),
    }
    POLICY { session: SESSION, from_round: UINT, sampling: Map(&SAMPLING), [?] x_epoch: UINT }
    RESUME {
        round: UINT, committed: UINT, digest: HASH, committed_tokens: Text, [?] target_kv: Text,
    }
    SESSION_OPEN {
        session: SESSION, epoch: UINT, contract: Contract, prompt: Prompt, [?] prompt_kv: Text,
        commit_log: Text, [?] resume: Map(&RESUME),
        [?] x_router: Text, [?] x_features: TEXTS, [?] x_policies: Array(&Map(&POLICY)),
        [?] x_self_decode: Bool, [?] x_options: Map(&OPTIONS), [?] x_priority: Int,
        [?] x_no_head: Bool,
    }
    SESSION_STATE {
        session: SESSION, epoch: UINT, round: UINT, committed: UINT, digest: HASH, [?] state: UINT,
        [?] x_vocab: UINT, [?] x_m_cap: UINT, [?] x_state: UINT,
    }
    ASSIGNMENT {
        session: SESSION, epoch: UINT, contract: Contract, verifier: Text, drafter: Text,
        prompt: Prompt, round: UINT, [?] sampling: Map(&SAMPLING), committed: UINT, digest: HASH,
        [?] committed_tokens: Text, m_init: UINT,
        [?] x_seq: UINT, [?] x_vocab: UINT, [?] x_features: TEXTS, [?] x_options: Map(&OPTIONS),
        [?] x_priority: Int, [?] x_prediction: UINTS,
    }
    STATUS {
        instance: Text, role: Type::Uint(1, 2), load: PERCENT, queue: UINT,
        [?] accept_milli: MILLI, [?] cache_mbps: UINT, ttl_ms: UINT,
        [?] x_uri: Text, [?] x_name: Text, [?] x_model: HASH, [?] x_tokenizer: HASH,
        [?] x_vocab: UINT, [?] x_context: UINT, [?] x_rules: UINTS, [?] x_features: TEXTS,
        [?] x_boot: Bytes, [?] x_draft_limit: UINT, [?] x_sessions: UINT, [?] x_draining: Bool,
        [?] x_precision: Text, [?] x_trouble: Text, [?] x_kv_milli: MILLI,
        [?] x_pass_us: UINT, [?] x_token_us: UINT, [?] x_engine: Text, [?] x_device: Text,
        [?] x_adapters: Array(&Map(&NAMED_MODEL)), [?] x_head: Map(&NAMED_MODEL),
    }
    NAMED_MODEL { name: Text, model: HASH, [?] accept_milli: MILLI }
    PROPOSAL {
        session: SESSION, epoch: UINT, round: UINT, drafter: Text, base: UINT, base_digest: HASH,
        tokens: NonEmpty(&UINT), [?] q_rows: Text, [?] draft_kv: Text, status: Map(&STATUS),
        [?] x_q_sha256: HASH, [?] x_q_sparse: Bytes,
    }
    VERDICT {
        session: SESSION, epoch: UINT, round: UINT, accepted: UINT, emitted: UINTS,
        committed: UINT, digest: HASH, action: UINT, m_cap: UINT, low: UINT, load: PERCENT,
        [?] x_sampling: Map(&SAMPLING),
    }
    REFUSAL { status: UINT, problem: Bytes }
    OUTPUT {
        session: SESSION, epoch: UINT, from: UINT, tokens: UINTS, final: Bool, [?] finish: UINT,
        [?] x_digest: HASH, [?] x_origins: Bytes, [?] x_logprobs: Array(&Bytes), [?] x_reason: Text,
        [?] x_cached: UINT, [?] x_kv: Text,
    }
    PROMPT_SCORES { from: UINT, logprobs: Array(&Bytes), ranks: UINTS }
    EVENT {
        session: SESSION, epoch: UINT, kind: UINT, committed: UINT, digest: HASH,
        [?] x_round: UINT, [?] x_seq: UINT, [?] x_reason: Text,
    }
    RECORD {
        epoch: UINT, [&] round: UINT, [&] emitted: UINTS, [&] committed: UINT, [&] digest: HASH,
        [?] x_action: UINT, [?] x_ctl: UINTS, [?] x_origins: Bytes, [?] x_logprobs: Array(&Bytes),
        [?] x_start: HASH, [?] x_precision: Text, [?] x_owner: Bytes,
    }
}

pub static TOKENS: Type = UINTS;

/// What can be decoded, by the name of its CDDL rule.
pub static KINDS: &[(&str, Type)] = &[
    ("proposal", Map(&PROPOSAL)),
    ("verdict", Map(&VERDICT)),
    ("record", Map(&RECORD)),
    ("output", Map(&OUTPUT)),
    ("proposals", Array(&Map(&PROPOSAL))),
    ("replies", Array(&Reply)),
    ("outputs", Array(&Map(&OUTPUT))),
    ("contract", Contract),
    ("session-open", Map(&SESSION_OPEN)),
    ("session-state", Map(&SESSION_STATE)),
    ("assignment", Map(&ASSIGNMENT)),
    ("status", Map(&STATUS)),
    ("prompt-scores", Map(&PROMPT_SCORES)),
    ("event", Map(&EVENT)),
    ("policy", Map(&POLICY)),
    ("refusal", Map(&REFUSAL)),
    ("tokens", UINTS),
];
