//! Every instruction set and precision against plain loops, on sizes around each block and tile.
//!
//! `.ci/valgrind` runs these too, so inputs and outputs are allocations of their exact size.

mod blocks;
mod plain;

use plain::{Linear, Model, Random};
use sdcp_kernels::{BLOCK_TOKENS, Cpu, Isa, Job, Kv, Precision};

const PRECISIONS: [Precision; 4] = [
    Precision::F32,
    Precision::F16,
    Precision::Bf16,
    Precision::Int8,
];

const ROWS: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 241];

fn variants() -> impl Iterator<Item = (Isa, Precision)> {
    (Isa::available().into_iter()).flat_map(|isa| PRECISIONS.map(|precision| (isa, precision)))
}

fn assert_close(found: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (f64::from(found) - expected).abs() <= tolerance;
        assert!(close, "{case}: value {index} is {found}, not {expected}");
    }
}

#[test]
fn products_match_plain_loops() {
    let mut random = Random(0);
    for (isa, precision) in variants() {
        let tolerance = if precision == Precision::Int8 {
            1e-4
        } else {
            1e-5
        };
        for outputs in [1, 15, 16, 17, 49] {
            for inputs in [1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 129] {
                let threads = random.pick(&[1, 2, 5]);
                let cpu = Cpu { isa, threads };
                let linear = Linear::new(&mut random, cpu, precision, [outputs, inputs]);
                let count = random.pick(&ROWS);
                let rows = random.values(count * inputs, 0.0, 1.0);
                let mut found = vec![f32::NAN; count * outputs];
                linear.matrix.apply(cpu, &rows, &mut found).unwrap();
                let wide: Vec<f64> = rows.iter().map(|&value| value.into()).collect();
                let expected = wide.chunks(inputs).flat_map(|row| linear.apply(row));
                let case = format!("{} {count} x {inputs} x {outputs}", isa.name());
                assert_close(&found, &expected.collect::<Vec<_>>(), tolerance, &case);
            }
        }
    }
}

/// A checksum of the products' bits, which x86 and Arm must agree on.
const BLOCK_PRODUCTS: u32 = 4_272_958_940;

#[test]
fn block_products_match_plain_loops() {
    for isa in Isa::available() {
        let (random, mut checksum) = (&mut Random(0), 0u32);
        for (kind, outputs) in blocks::KINDS
            .iter()
            .flat_map(|&kind| [1, 15, 16, 17, 49].map(|outputs| (kind, outputs)))
        {
            let cpu = Cpu {
                isa,
                threads: random.pick(&[1, 2, 5]),
            };
            let inputs = kind.1 * random.pick(&[1, 2, 3]);
            let below = (random.pick(&blocks::KINDS[..6]), random.pick(&[0, 0, 3]));
            let (matrix, weights) = blocks::stacked(random, cpu, &[(kind, outputs), below], inputs);
            let all: Vec<_> = (0..matrix.outputs() as u32).collect();
            let mut held = vec![f32::NAN; weights.len()];
            matrix.look_up(&all, &mut held).unwrap();
            assert_eq!(held, weights, "{}", kind.0);

            let count = random.pick(&ROWS);
            let rows = blocks::activations(random, count * inputs);
            let mut found = vec![f32::NAN; count * all.len()];
            matrix.apply(cpu, &rows, &mut found).unwrap();
            let dot = |a: &[f32], b: &[f32]| {
                a.iter()
                    .zip(b)
                    .map(|(&a, &b)| f64::from(a) * f64::from(b))
                    .sum()
            };
            let expected = rows
                .chunks(inputs)
                .flat_map(|row| weights.chunks(inputs).map(move |each| dot(row, each)));
            let case = format!("{} {} {count} x {inputs} x {outputs}", isa.name(), kind.0);
            assert_close(&found, &expected.collect::<Vec<_>>(), 2e-5, &case);
            checksum = found.iter().fold(checksum, |sum, value| {
                sum.wrapping_mul(31).wrapping_add(value.to_bits())
            });
        }
        if isa.name() != "portable" {
            assert_eq!(checksum, BLOCK_PRODUCTS, "{}", isa.name());
        }
    }
}

/// Under an emulator, a CPU that lacked a feature would leave its kernels untested without a word.
#[test]
fn the_instruction_set_that_the_run_is_for_is_available() {
    let expected = std::env::var("SDCP_EXPECT_ISA").unwrap_or("portable".into());
    assert!(Isa::available().iter().any(|isa| isa.name() == expected));
}

#[test]
fn passes_match_plain_loops() {
    for (variant, (isa, precision)) in variants().enumerate() {
        for seed in (0..8).map(|case| 100 * variant as u64 + case) {
            check_passes(isa, precision, seed);
        }
    }
}

/// Three sequences advance by ragged steps through shuffled blocks that start out full of NaNs.
fn check_passes(isa: Isa, precision: Precision, seed: u64) {
    let random = &mut Random(seed);
    let threads = random.pick(&[1, 2, 5]);
    let cpu = Cpu { isa, threads };
    let model = Model::new(random, cpu, precision);
    let mut fused = model.fused(precision == Precision::Int8);
    let (vocab, shape) = (fused.vocab(), fused.kv_shape());

    // Now and then a job is longer than one batch.
    let longest = if seed.is_multiple_of(100) { 260 } else { 33 };
    let lengths = [random.pick(&[1, 15, 16]), random.pick(&[17, 32]), longest];
    let sequences: [Vec<u32>; 3] =
        lengths.map(|length| (0..length).map(|_| random.below(vocab) as u32).collect());
    let counts = lengths.map(|length: usize| length.div_ceil(BLOCK_TOKENS));
    let mut free: Vec<u32> = (0..counts.iter().sum::<usize>() as u32).collect();
    let mut kv = Kv::new(shape, free.len()).unwrap();
    for block in 0..free.len() {
        let stale = vec![0xff; shape.block_bytes()];
        kv.write_block(block, &stale).unwrap();
    }
    let mut take = |_| free.swap_remove(random.below(free.len()));
    let tables: [Vec<u32>; 3] = counts.map(|count| (0..count).map(&mut take).collect());

    let plain = sequences.each_ref().map(|tokens| model.score(tokens));
    // With 8-bit weights, KV and activations have 16 bits.
    let tolerance = if shape.half { 2e-2 } else { 2e-4 };
    let mut done = [0; 3];
    while done != lengths {
        let (mut jobs, mut expected) = (Vec::new(), Vec::new());
        for index in 0..3 {
            // A step back is what a rejected proposal leaves.
            let start = done[index].saturating_sub(random.pick(&[0, 0, 3]));
            let end = lengths[index].min(start + random.pick(&[0, 1, 5, 7, 16, 250]));
            let rows = (end - start).min(random.pick(&[0, 1, 4, 250]));
            jobs.push(Job {
                blocks: &tables[index][..end.div_ceil(BLOCK_TOKENS)],
                start,
                tokens: &sequences[index][start..end],
                rows,
            });
            expected.extend(plain[index][end - rows..end].iter().flatten());
            done[index] = done[index].max(end);
        }
        let mut found = vec![f32::NAN; expected.len()];
        fused.score(cpu, &mut kv, &jobs, &mut found).unwrap();
        assert_close(&found, &expected, tolerance, &format!("seed {seed}"));
    }
}
