//! Seeded models, and their forward pass in float64 with nothing but loops.

use std::sync::Arc;

use sdcp_kernels::{Cpu, Layer, Llama, Matrix, Part, Precision, Projection, Shape, Source};

const EPSILON: f32 = 1e-5;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) as usize % end
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Within `spread` of `centre`.
    pub fn values(&mut self, count: usize, centre: f32, spread: f32) -> Vec<f32> {
        let value = |_| centre + spread * (self.below(2001) as f32 / 1000.0 - 1.0);
        (0..count).map(value).collect()
    }
}

/// A packed matrix, with the weights as packing left them.
pub struct Linear {
    pub matrix: Arc<Matrix>,
    weights: Vec<f32>,
    bias: Option<Vec<f32>>,
}

impl Linear {
    /// Packs two parts of odd sizes from bytes at an odd address.
    pub fn new(
        random: &mut Random,
        cpu: Cpu,
        precision: Precision,
        [outputs, inputs]: [usize; 2],
    ) -> Self {
        let spread = (3.0 / inputs as f32).sqrt();
        let given = random.values(outputs * inputs, 0.0, spread);
        let bytes: Box<[u8]> = [&[0], bytemuck::cast_slice(&given)].concat().into();
        let (first, second) = bytes[1..].split_at(4 * inputs * random.below(outputs + 1));
        let parts = [first, second].map(|bytes| Part {
            source: Source::Memory(bytes),
            stored: Precision::F32,
            outputs: bytes.len() / 4 / inputs,
            paired_head: 0,
        });
        let matrix = Matrix::pack(cpu, &parts, inputs, Some(precision)).unwrap();
        let (all, mut weights): (Vec<_>, _) = ((0..outputs as u32).collect(), given.clone());
        weights.fill(f32::NAN);
        matrix.look_up(&all, &mut weights).unwrap();
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= spread / 200.0;
        assert!(weights.iter().zip(&given).all(close));
        Self {
            matrix: Arc::new(matrix),
            weights,
            bias: None,
        }
    }

    fn row(&self, output: usize) -> impl Iterator<Item = f64> {
        let inputs = self.matrix.inputs();
        (self.weights[output * inputs..][..inputs].iter()).map(|&weight| weight.into())
    }

    pub fn apply(&self, values: &[f64]) -> Vec<f64> {
        let output = |index| {
            let bias = self.bias.as_ref().map_or(0.0, |bias| bias[index]);
            let terms = self.row(index).zip(values).map(|(a, b)| a * b);
            f64::from(bias) + terms.sum::<f64>()
        };
        (0..self.matrix.outputs()).map(output).collect()
    }
}

struct Block {
    /// Before attention, of queries, of keys, and before the MLP.
    norms: [Option<Vec<f32>>; 4],
    /// Queries, keys and values; output; gate and up; down.
    linears: [Linear; 4],
    window: Option<usize>,
}

pub struct Model {
    heads: usize,
    kv_heads: usize,
    frequencies: Vec<f32>,
    embedding: Linear,
    blocks: Vec<Block>,
    norm: Vec<f32>,
}

impl Model {
    pub fn new(random: &mut Random, cpu: Cpu, precision: Precision) -> Self {
        let (width, inner) = (random.pick(&[3, 15, 17, 65]), random.pick(&[1, 16, 33]));
        let (kv_heads, size) = (random.pick(&[1, 2, 3]), random.pick(&[2, 14, 16, 18, 34]));
        let heads = kv_heads * random.pick(&[1, 2, 7]);
        let shapes = [
            [(heads + 2 * kv_heads) * size, width],
            [width, heads * size],
            [2 * inner, width],
            [width, inner],
        ];
        let block = |random: &mut Random| {
            let extras = random.pick(&[false, true]);
            let norms = [(true, width), (extras, size), (extras, size), (true, width)];
            Block {
                norms: norms.map(|(used, count)| used.then(|| random.values(count, 1.0, 0.3))),
                linears: shapes.map(|shape| Linear {
                    bias: extras.then(|| random.values(shape[0], 0.0, 0.2)),
                    ..Linear::new(random, cpu, precision, shape)
                }),
                window: random.pick(&[None, None, Some(1), Some(16), Some(19)]),
            }
        };
        let vocab = random.pick(&[1, 17, 47]);
        Self {
            heads,
            kv_heads,
            frequencies: random.values(size / 2, 0.5, 0.5),
            embedding: Linear::new(random, cpu, precision, [vocab, width]),
            blocks: (0..1 + random.below(2)).map(|_| block(random)).collect(),
            norm: random.values(width, 1.0, 0.3),
        }
    }

    pub fn fused(&self, half_kv: bool) -> Llama {
        let layer = |block: &Block| {
            let [attention_norm, query_norm, key_norm, mlp_norm] = block.norms.clone();
            let [qkv, output, gate_up, down] = block.linears.each_ref().map(|linear| Projection {
                weights: linear.matrix.clone(),
                bias: linear.bias.clone(),
            });
            Layer {
                attention_norm: attention_norm.unwrap(),
                qkv,
                query_norm,
                key_norm,
                window: block.window,
                output,
                mlp_norm: mlp_norm.unwrap(),
                gate_up,
                down,
            }
        };
        let shape = Shape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            epsilon: EPSILON,
            frequencies: self.frequencies.clone(),
            rope_gain: 1.0,
            half_kv,
        };
        let (tied, layers) = (&self.embedding.matrix, self.blocks.iter().map(layer));
        let norm = self.norm.clone();
        Llama::new(shape, tied.clone(), layers.collect(), norm, tied.clone()).unwrap()
    }

    /// The logits after each token.
    pub fn score(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        let embed = |&token: &u32| self.embedding.row(token as usize).collect();
        let mut rows: Vec<Vec<f64>> = tokens.iter().map(embed).collect();
        for block in &self.blocks {
            let [qkv, output, gate_up, down] = &block.linears;
            let mut past = Vec::new();
            for (position, row) in rows.iter_mut().enumerate() {
                let projected = qkv.apply(&normed(row, block.norms[0].as_deref()));
                past.push(self.split_heads(block, &projected, position));
                let seen = &past[past
                    .len()
                    .saturating_sub(block.window.unwrap_or(usize::MAX))..];
                let attended = (0..self.heads).flat_map(|head| self.attend(seen, head));
                add(row, &output.apply(&attended.collect::<Vec<_>>()));
                let both = gate_up.apply(&normed(row, block.norms[3].as_deref()));
                let (gates, ups) = both.split_at(both.len() / 2);
                let gated = (gates.iter().zip(ups)).map(|(g, up)| g / (1.0 + (-g).exp()) * up);
                add(row, &down.apply(&gated.collect::<Vec<_>>()));
            }
        }
        let logits = |row: &Vec<f64>| self.embedding.apply(&normed(row, Some(&self.norm)));
        rows.iter().map(logits).collect()
    }

    fn split_heads(&self, block: &Block, projected: &[f64], position: usize) -> Vec<Vec<f64>> {
        let half = self.frequencies.len();
        let mut heads: Vec<_> = projected.chunks(2 * half).map(<[_]>::to_vec).collect();
        for (index, head) in heads[..self.heads + self.kv_heads].iter_mut().enumerate() {
            *head = normed(
                head,
                block.norms[1 + usize::from(index >= self.heads)].as_deref(),
            );
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let (sin, cos) = f64::from(frequency * position as f32).sin_cos();
                let (x, y) = (head[pair], head[pair + half]);
                (head[pair], head[pair + half]) = (x * cos - y * sin, y * cos + x * sin);
            }
        }
        heads
    }

    /// For the last of the `seen` positions.
    fn attend(&self, seen: &[Vec<Vec<f64>>], head: usize) -> Vec<f64> {
        let query = &seen[seen.len() - 1][head];
        let key = self.heads + head / (self.heads / self.kv_heads);
        let (mut mixed, mut total) = (vec![0.0; query.len()], 0.0);
        for heads in seen {
            let score: f64 = query.iter().zip(&heads[key]).map(|(a, b)| a * b).sum();
            let weight = (score / (query.len() as f64).sqrt()).exp();
            for (sum, value) in mixed.iter_mut().zip(&heads[key + self.kv_heads]) {
                *sum += weight * value;
            }
            total += weight;
        }
        mixed.iter().map(|sum| sum / total).collect()
    }
}

fn normed(values: &[f64], weights: Option<&[f32]>) -> Vec<f64> {
    let Some(weights) = weights else {
        return values.to_vec();
    };
    let mean = values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64;
    let scaled = |(value, &weight): (&f64, &f32)| {
        value * f64::from(weight) / (mean + f64::from(EPSILON)).sqrt()
    };
    values.iter().zip(weights).map(scaled).collect()
}

fn add(row: &mut [f64], other: &[f64]) {
    row.iter_mut().zip(other).for_each(|(a, b)| *a += b);
}
