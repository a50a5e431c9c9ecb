//! Matrices of the quantised types, made of sample blocks that the `gguf` package has dequantised.

use sdcp_kernels::{Cpu, Matrix, Part, Precision, Source};

use crate::plain::Random;

/// A quantised type: its name, and the weights and bytes of a block.
pub type Kind = (&'static str, usize, usize);

pub const KINDS: [Kind; 10] = [
    ("Q4_0", 32, 18),
    ("Q4_1", 32, 20),
    ("Q5_0", 32, 22),
    ("Q5_1", 32, 24),
    ("Q8_0", 32, 34),
    ("IQ4_NL", 32, 18),
    ("Q4_K", 256, 144),
    ("Q5_K", 256, 176),
    ("Q6_K", 256, 210),
    ("IQ4_XS", 256, 136),
];

/// Stacks so many outputs of each kind. Returns the matrix and the weights that it should hold.
pub fn stacked(
    random: &mut Random,
    cpu: Cpu,
    kinds: &[(Kind, usize)],
    inputs: usize,
) -> (Matrix, Vec<f32>) {
    let (mut stored, mut weights) = (Vec::new(), Vec::new());
    for &((name, count, size), outputs) in kinds {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/awkward/samples");
        let file = std::fs::read(format!("{folder}/{name}.bin")).unwrap();
        let samples: Vec<_> = file.chunks(size + 4 * count).collect();
        let mut bytes = vec![0]; // so that the blocks lie at an odd address
        for _ in 0..outputs * inputs / count {
            let (block, values) = random.pick(&samples).split_at(size);
            bytes.extend(block);
            weights.extend(
                values
                    .as_chunks()
                    .0
                    .iter()
                    .map(|value| f32::from_le_bytes(*value)),
            );
        }
        stored.push(bytes.into_boxed_slice());
    }
    let parts = kinds
        .iter()
        .zip(&stored)
        .map(|(&((name, ..), outputs), bytes)| Part {
            source: Source::Memory(&bytes[1..]),
            stored: Precision::named(name).unwrap(),
            outputs,
            paired_head: 0,
        });
    let matrix = Matrix::pack(cpu, &parts.collect::<Vec<_>>(), inputs, None);
    (matrix.unwrap(), weights)
}

/// Activations that eight bits hold exactly, with another scale for each 32.
pub fn activations(random: &mut Random, count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count];
    for block in values.chunks_mut(32) {
        let scale = random.pick(&[1.0, 0.25, -0.5]) / 128.0;
        block.fill_with(|| (random.below(255) as f32 - 127.0) * scale);
        block[random.below(32)] = 127.0 * scale;
    }
    values
}
