//! The whole forward pass of a Llama-family model.

use std::sync::Arc;

use crate::attention::Attention;
use crate::kv::{Job, Kv, KvShape};
use crate::linear::{MAX_ROWS, Output};
use crate::math::{rms_norm, swiglu};
use crate::matrix::Matrix;
use crate::memory::Scratch;
use crate::pool::{Cpu, Turn};
use crate::simd::vectorised;
use crate::{Error, require};

/// A linear layer, with its bias if it has one.
pub struct Projection {
    pub weights: Arc<Matrix>,
    pub bias: Option<Vec<f32>>,
}

impl Projection {
    fn maps(&self, inputs: usize, outputs: usize) -> bool {
        (self.weights.inputs(), self.weights.outputs()) == (inputs, outputs)
            && self.bias.as_ref().is_none_or(|bias| bias.len() == outputs)
    }

    fn apply(&self, turn: &mut Turn, fill: impl Fn(usize, &mut [f32]) + Sync, output: Output) {
        self.weights
            .multiply(turn, &fill, self.bias.as_deref(), output);
    }
}

/// The weights of one transformer block.
pub struct Layer {
    pub attention_norm: Vec<f32>,
    /// Queries, keys and values, stacked.
    pub qkv: Projection,
    pub query_norm: Option<Vec<f32>>,
    pub key_norm: Option<Vec<f32>>,
    pub window: Option<usize>,
    pub output: Projection,
    pub mlp_norm: Vec<f32>,
    /// Gate and up, stacked.
    pub gate_up: Projection,
    pub down: Projection,
}

/// The hyperparameters that the sizes of the weights do not give.
pub struct Shape {
    pub heads: usize,
    pub kv_heads: usize,
    pub epsilon: f32,
    /// Radians a position, for each pair of a head's dimensions.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub rope_gain: f32,
    /// Whether KV is kept in float16 instead of float32.
    pub half_kv: bool,
}

/// A loaded model.
pub struct Llama {
    shape: Shape,
    embedding: Arc<Matrix>,
    layers: Vec<Layer>,
    norm: Vec<f32>,
    head: Arc<Matrix>,
    hidden: Scratch,
    /// The outputs of `qkv`, then of `gate_up`.
    projected: Scratch,
    attended: Scratch,
}

impl Llama {
    pub fn new(
        shape: Shape,
        embedding: Arc<Matrix>,
        layers: Vec<Layer>,
        norm: Vec<f32>,
        head: Arc<Matrix>,
    ) -> Result<Self, Error> {
        let (width, head_size) = (embedding.inputs(), 2 * shape.frequencies.len());
        let grouped = shape.kv_heads > 0 && shape.heads.is_multiple_of(shape.kv_heads);
        require(
            grouped,
            "the query heads do not divide among the heads of KV",
        )?;
        let layer_fits = |layer: &Layer| {
            let inner = layer.down.weights.inputs();
            layer
                .qkv
                .maps(width, (shape.heads + 2 * shape.kv_heads) * head_size)
                && layer.output.maps(shape.heads * head_size, width)
                && layer.gate_up.maps(width, 2 * inner)
                && layer.down.maps(inner, width)
                && [&layer.attention_norm, &layer.mlp_norm]
                    .iter()
                    .all(|norm| norm.len() == width)
                && layer
                    .query_norm
                    .iter()
                    .chain(&layer.key_norm)
                    .all(|norm| norm.len() == head_size)
                && layer.window != Some(0)
        };
        let fits = !layers.is_empty()
            && layers.iter().all(layer_fits)
            && (norm.len(), head.inputs(), head.outputs()) == (width, width, embedding.outputs());
        require(
            fits,
            "the weights do not have the shapes that the configuration gives",
        )?;
        let (hidden, projected, attended) = Default::default();
        Ok(Self {
            shape,
            embedding,
            layers,
            norm,
            head,
            hidden,
            projected,
            attended,
        })
    }

    pub fn vocab(&self) -> usize {
        self.head.outputs()
    }

    pub fn kv_shape(&self) -> KvShape {
        KvShape {
            layers: self.layers.len(),
            heads: self.shape.kv_heads,
            head_size: 2 * self.shape.frequencies.len(),
            half: self.shape.half_kv,
        }
    }

    /// Writes each job's wanted rows to `logits`, in order. An error leaves `kv` as it was.
    pub fn score(
        &mut self,
        cpu: Cpu,
        kv: &mut Kv,
        jobs: &[Job],
        mut logits: &mut [f32],
    ) -> Result<(), Error> {
        let vocab = self.vocab();
        let projections = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.qkv, &layer.output, &layer.gate_up, &layer.down]);
        (projections.map(|each| &each.weights).chain([&self.head]))
            .try_for_each(|matrix| matrix.check(cpu))?;
        require(
            kv.shape == self.kv_shape(),
            "the KV belongs to another model",
        )?;
        jobs.iter().try_for_each(|job| kv.check(job))?;
        let known = jobs
            .iter()
            .flat_map(|job| job.tokens)
            .all(|&token| (token as usize) < vocab);
        require(known, "a token is outside the vocabulary")?;
        require(
            logits.len() == wanted_rows(jobs) * vocab,
            "the result has the wrong size",
        )?;
        for batch in batches(jobs, cpu.isa.tile_shape().0) {
            let (these, rest) = logits.split_at_mut(wanted_rows(&batch) * vocab);
            self.pass(&mut cpu.take_turn(), kv, &batch, these)?;
            logits = rest;
        }
        Ok(())
    }

    fn pass(
        &mut self,
        turn: &mut Turn,
        kv: &mut Kv,
        jobs: &[Job],
        logits: &mut [f32],
    ) -> Result<(), Error> {
        let (isa, width, epsilon) = (turn.isa, self.norm.len(), self.shape.epsilon);
        let normed = |hidden: &[f32], weights: &[f32], row: usize, to: &mut [f32]| {
            to.copy_from_slice(&hidden[row * width..][..width]);
            vectorised!(isa, |_| rms_norm(to, weights, epsilon));
        };
        let tokens: Vec<u32> = jobs.iter().flat_map(|job| job.tokens).copied().collect();
        let turns = self.shape.turns(jobs);
        let mut hidden = self.hidden.take(tokens.len() * width);
        self.embedding.look_up(&tokens, hidden)?;

        for (index, layer) in self.layers.iter().enumerate() {
            let projected = self
                .projected
                .take(tokens.len() * layer.qkv.weights.outputs());
            let fill = |row, to: &mut [f32]| normed(hidden, &layer.attention_norm, row, to);
            layer.qkv.apply(turn, fill, Output::Replace(projected));

            // Past the last layer's keys and values, only rows that need logits matter.
            let wanted_only = index + 1 == self.layers.len();
            if wanted_only {
                hidden = keep_wanted(hidden, jobs, width);
            }
            let (rows, inner) = (hidden.len() / width, layer.output.weights.inputs());
            let attended = self.attended.take(rows * inner);
            let attention = Attention {
                layer: index,
                heads: self.shape.heads,
                window: layer.window.unwrap_or(usize::MAX),
                query_norm: layer.query_norm.as_deref(),
                key_norm: layer.key_norm.as_deref(),
                epsilon,
                jobs,
                projected,
                turns: &turns,
                wanted_only,
            };
            attention.run(turn, kv, attended);
            let fill =
                |row: usize, to: &mut [f32]| to.copy_from_slice(&attended[row * inner..][..inner]);
            layer.output.apply(turn, fill, Output::AddTo(hidden));

            let inner = layer.down.weights.inputs();
            let projected = self.projected.take(rows * 2 * inner);
            let fill = |row, to: &mut [f32]| normed(hidden, &layer.mlp_norm, row, to);
            layer.gate_up.apply(turn, fill, Output::Replace(projected));
            let fill = |row: usize, to: &mut [f32]| {
                let (gates, ups) = projected[row * 2 * inner..].split_at(inner);
                vectorised!(isa, |_| swiglu(gates, ups, to));
            };
            layer.down.apply(turn, fill, Output::AddTo(hidden));
        }
        let fill = |row, to: &mut [f32]| normed(hidden, &self.norm, row, to);
        self.head
            .multiply(turn, &fill, None, Output::Replace(logits));
        Ok(())
    }
}

impl Shape {
    /// RoPE's cosines and sines for each token, from angles rounded to float32 as in training.
    fn turns(&self, jobs: &[Job]) -> Vec<f32> {
        let mut turns = Vec::new();
        for position in jobs
            .iter()
            .flat_map(|job| job.start..job.start + job.tokens.len())
        {
            let angles = self
                .frequencies
                .iter()
                .map(|frequency| frequency * position as f32);
            turns.extend(angles.clone().map(|angle| angle.cos() * self.rope_gain));
            turns.extend(angles.map(|angle| angle.sin() * self.rope_gain));
        }
        turns
    }
}

fn wanted_rows(jobs: &[Job]) -> usize {
    jobs.iter().map(|job| job.rows).sum()
}

fn keep_wanted<'a>(hidden: &'a mut [f32], jobs: &[Job], width: usize) -> &'a mut [f32] {
    let (mut end, mut kept) = (0, 0);
    for job in jobs {
        end += job.tokens.len() * width;
        hidden.copy_within(end - job.rows * width..end, kept);
        kept += job.rows * width;
    }
    &mut hidden[..kept]
}

/// Cuts jobs into batches of about equal size, none above `MAX_ROWS` tokens.
fn batches<'a>(jobs: &[Job<'a>], tile_rows: usize) -> Vec<Vec<Job<'a>>> {
    let total: usize = jobs.iter().map(|job| job.tokens.len()).sum();
    let size = total
        .div_ceil(total.div_ceil(MAX_ROWS).max(1))
        .next_multiple_of(tile_rows);
    let mut batches: Vec<Vec<Job>> = Vec::new();
    let mut room = 0;
    for mut job in jobs.iter().copied() {
        while !job.tokens.is_empty() {
            if room == 0 {
                batches.push(Vec::new());
                room = size;
            }
            let (tokens, rest) = job.tokens.split_at(room.min(job.tokens.len()));
            let rows = job.rows.saturating_sub(rest.len());
            let last = batches.len() - 1;
            batches[last].push(Job {
                tokens,
                rows,
                ..job
            });
            room -= tokens.len();
            job = Job {
                start: job.start + tokens.len(),
                tokens: rest,
                rows: job.rows - rows,
                ..job
            };
        }
    }
    batches
}
