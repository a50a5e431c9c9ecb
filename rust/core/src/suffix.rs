//! Drafting without a model: proposes what followed an earlier occurrence of the text's end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

const ROOT: u32 = 0;
const NONE: u32 = u32::MAX;
/// How many classes of suffixes learn of each new occurrence. Telling all of them would be
/// quadratic on repetitive text; the rest keep an older occurrence, which is still a true one.
const REFRESHED_STATES: usize = 32;
const MAX_CONTINUATION: usize = 1 << 16;
/// A token adds at most two states and, on average, three edges, which have 32-bit numbers.
pub const MAX_TOKENS: usize = 1 << 30;

/// A class of substrings that end at the same places.
#[derive(Clone, Copy)]
struct State {
    longest: u32,
    /// The class of the next shorter suffix.
    link: u32,
    /// Just past a recent occurrence.
    end: u32,
    /// The head of this state's list in `labels`.
    last_label: u32,
}

/// A suffix automaton, built in amortised constant time a token.
pub struct SuffixIndex {
    tokens: Vec<u32>,
    states: Vec<State>,
    edges: HashMap<(u32, u32), u32>,
    /// Each edge's token and the same state's previous label, for when a state is split.
    labels: Vec<(u32, u32)>,
    whole: u32,
    /// The longest suffix that occurred before, as it stood before the last token refreshed it.
    matched: State,
}

impl Default for SuffixIndex {
    fn default() -> Self {
        let root = State {
            longest: 0,
            link: NONE,
            end: 0,
            last_label: NONE,
        };
        Self {
            tokens: Vec::new(),
            states: vec![root],
            edges: HashMap::new(),
            labels: Vec::new(),
            whole: ROOT,
            matched: root,
        }
    }
}

impl SuffixIndex {
    /// Appends tokens, or nothing and returns `None` if the sequence would pass `MAX_TOKENS`.
    pub fn extend(&mut self, tokens: &[u32]) -> Option<()> {
        (self.tokens.len() + tokens.len() <= MAX_TOKENS)
            .then(|| tokens.iter().for_each(|&token| self.push(token)))
    }

    /// Up to `limit` tokens that followed the longest earlier match, and that match's length.
    /// The text is taken to go on with `draft`, whose own tokens are not searched.
    pub fn continuation(&self, draft: &[u32], limit: usize) -> (Vec<u32>, usize) {
        let (mut state, mut end, mut length) = (self.whole, self.matched.end, self.matched.longest);
        // The whole text has no edges, so `follow` begins by shortening it.
        for &token in draft {
            (state, length) = self.follow(state, length, token);
            end = self.states[state as usize].end;
        }
        if length == 0 {
            return (Vec::new(), 0);
        }
        // Reaching the end means that the text has a period, so the guess goes round again.
        let following = self.tokens[end as usize..].iter().chain(draft).cycle();
        let tokens = following
            .take(limit.min(MAX_CONTINUATION))
            .copied()
            .collect();
        (tokens, length as usize)
    }

    /// The class and the length of the longest match, once a match in `state` has gained a token.
    fn follow(&self, mut state: u32, mut length: u32, token: u32) -> (u32, u32) {
        loop {
            if let Some(&next) = self.edges.get(&(state, token)) {
                return (next, length + 1);
            }
            if state == ROOT {
                return (ROOT, 0);
            }
            state = self.states[state as usize].link;
            length = self.states[state as usize].longest;
        }
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        let end = self.tokens.len() as u32;
        let whole = self.add_state(State {
            longest: end,
            link: ROOT,
            end,
            last_label: NONE,
        });
        let mut suffix = std::mem::replace(&mut self.whole, whole);
        while suffix != NONE {
            if let Some(next) = self.add_edge(suffix, token, whole) {
                self.states[whole as usize].link = self.split(suffix, token, next);
                break;
            }
            suffix = self.states[suffix as usize].link;
        }

        let mut suffix = self.states[whole as usize].link;
        self.matched = self.states[suffix as usize];
        for _ in 0..REFRESHED_STATES {
            let Some(state) = self.states.get_mut(suffix as usize) else {
                break;
            };
            state.end = end;
            suffix = state.link;
        }
    }

    /// The class whose longest string is that of `suffix` plus `token`, cut from `next` if need be.
    fn split(&mut self, mut suffix: u32, token: u32, next: u32) -> u32 {
        let (longest, old) = (
            self.states[suffix as usize].longest + 1,
            self.states[next as usize],
        );
        if old.longest == longest {
            return next;
        }
        let shorter = self.add_state(State {
            longest,
            last_label: NONE,
            ..old
        });
        self.states[next as usize].link = shorter;
        let mut label = old.last_label;
        while let Some(&(token, previous)) = self.labels.get(label as usize) {
            self.add_edge(shorter, token, self.edges[&(next, token)]);
            label = previous;
        }
        while let Some(edge) = self
            .edges
            .get_mut(&(suffix, token))
            .filter(|to| **to == next)
        {
            *edge = shorter;
            suffix = self.states[suffix as usize].link;
        }
        shorter
    }

    fn add_state(&mut self, state: State) -> u32 {
        self.states.push(state);
        self.states.len() as u32 - 1
    }

    /// Adds an edge. If there is one already, leaves it alone and returns where it leads.
    fn add_edge(&mut self, from: u32, token: u32, to: u32) -> Option<u32> {
        match self.edges.entry((from, token)) {
            Entry::Occupied(edge) => return Some(*edge.get()),
            Entry::Vacant(edge) => edge.insert(to),
        };
        let head = &mut self.states[from as usize].last_label;
        self.labels.push((token, *head));
        *head = self.labels.len() as u32 - 1;
        None
    }
}
