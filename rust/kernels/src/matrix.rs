//! Weights packed into *panels*: all the units of sixteen outputs, one after another.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::formats::Unit;
use crate::memory::{Buffer, Disjoint, scratch};
use crate::pool::Cpu;
use crate::simd::{LANES, Lanes, vectorised};
use crate::{Error, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    F32,
    F16,
    Bf16,
    Int8,
}

/// Compiles `$body` once for each precision, with `$name` as its unit type.
macro_rules! for_precision {
    ($precision:expr, |$name:ident| $body:expr) => {
        match $precision {
            $crate::Precision::F32 => {
                type $name = [$crate::simd::Lanes; $crate::simd::LANES];
                $body
            }
            $crate::Precision::F16 => {
                type $name = [$crate::formats::F16Line; $crate::simd::LANES];
                $body
            }
            $crate::Precision::Bf16 => {
                type $name = [$crate::formats::Bf16Line; $crate::simd::LANES];
                $body
            }
            $crate::Precision::Int8 => {
                type $name = $crate::formats::Int8Unit;
                $body
            }
        }
    };
}
pub(crate) use for_precision;

/// Where a part's weights are read from.
pub enum Source<'a> {
    Memory(&'a [u8]),
    /// Read piece by piece rather than mapped, so that the process never holds the weights twice.
    File {
        file: File,
        offset: u64,
    },
}

/// Row-major floats, one row of weights for each output.
pub struct Part<'a> {
    pub source: Source<'a>,
    pub stored: Precision,
    pub outputs: usize,
}

impl Part<'_> {
    /// Fills `values`, beginning with value number `first`.
    #[inline(always)]
    fn read(&self, first: usize, values: &mut [f32], halves: &mut Vec<u16>) -> io::Result<()> {
        if self.stored == Precision::F32 {
            return self.read_bytes(first * 4, bytemuck::cast_slice_mut(values));
        }
        let halves = scratch(halves, values.len());
        self.read_bytes(first * 2, bytemuck::cast_slice_mut(halves))?;
        if self.stored == Precision::F16 {
            bytemuck::cast_slice::<u16, f16>(halves).convert_to_f32_slice(values);
        } else {
            for (value, bits) in values.iter_mut().zip(halves) {
                *value = f32::from_bits(u32::from(*bits) << 16);
            }
        }
        Ok(())
    }

    fn read_bytes(&self, at: usize, bytes: &mut [u8]) -> io::Result<()> {
        match &self.source {
            Source::Memory(all) => io::Read::read_exact(&mut all.get(at..).unwrap_or(&[]), bytes),
            Source::File { file, offset } => file.read_exact_at(bytes, offset + at as u64),
        }
    }
}

/// The packed weights of one linear layer.
pub struct Matrix {
    pub(crate) panels: Buffer,
    precision: Precision,
    outputs: usize,
    inputs: usize,
}

thread_local! {
    static UNPACKED: RefCell<(Vec<f32>, Vec<u16>)> = RefCell::default();
}

impl Matrix {
    /// Stacks the outputs of `parts`.
    pub fn pack(
        cpu: Cpu,
        parts: &[Part],
        inputs: usize,
        precision: Precision,
    ) -> Result<Self, Error> {
        let outputs = parts
            .iter()
            .fold(0usize, |sum, part| sum.saturating_add(part.outputs));
        let sides = 1..1 << 28;
        require(
            sides.contains(&outputs) && sides.contains(&inputs),
            "a matrix is empty or too large",
        )?;
        let floats = parts.iter().all(|part| part.stored != Precision::Int8);
        require(floats, "weights must be stored as floats")?;
        let panels = for_precision!(precision, |U| pack::<U>(cpu, parts, outputs, inputs))?;
        Ok(Self {
            panels,
            precision,
            outputs,
            inputs,
        })
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// Copies out the weights of some outputs. A tied head thus serves as the embedding table.
    pub fn look_up(&self, outputs: &[u32], rows: &mut [f32]) -> Result<(), Error> {
        let known = outputs
            .iter()
            .all(|&output| (output as usize) < self.outputs);
        require(known, "a token is outside the vocabulary")?;
        require(
            rows.len() == outputs.len() * self.inputs,
            "the result has the wrong size",
        )?;
        for (&output, row) in outputs.iter().zip(rows.chunks_mut(self.inputs)) {
            let (panel, lane) = (output as usize / LANES, output as usize % LANES);
            for_precision!(self.precision, |U| {
                let units = &self.panels.items::<U>()[panel * self.inputs.div_ceil(U::INPUTS)..];
                for (unit, values) in units.iter().zip(row.chunks_mut(U::INPUTS)) {
                    unit.unpack(lane, values);
                }
            });
        }
        Ok(())
    }
}

fn pack<U: Unit>(cpu: Cpu, parts: &[Part], outputs: usize, inputs: usize) -> io::Result<Buffer> {
    let (panels, units) = (outputs.div_ceil(LANES), inputs.div_ceil(U::INPUTS));
    let mut buffer = Buffer::zeroed(panels * units * size_of::<U>())?;
    let packed = Disjoint::new(buffer.items_mut::<U>());
    let failure = OnceLock::new();
    cpu.take_turn().run(panels, |panel| {
        // SAFETY: each task has a panel of its own.
        let units = unsafe { packed.part(panel * units..(panel + 1) * units) };
        UNPACKED.with_borrow_mut(|(values, halves)| {
            let values = scratch(values, LANES * inputs);
            vectorised!(
                cpu.isa,
                |_| match read_panel(parts, panel, values, halves) {
                    Ok(()) => pack_panel(values, units),
                    Err(error) => drop(failure.set(error)),
                }
            )
        });
    });
    failure.into_inner().map_or(Ok(buffer), Err)
}

#[inline(always)]
fn read_panel(
    parts: &[Part],
    panel: usize,
    mut values: &mut [f32],
    halves: &mut Vec<u16>,
) -> io::Result<()> {
    let inputs = values.len() / LANES;
    let mut skip = panel * LANES;
    for part in parts {
        let rows = part.outputs.saturating_sub(skip).min(values.len() / inputs);
        let (these, rest) = values.split_at_mut(rows * inputs);
        part.read(skip * inputs, these, halves)?;
        (values, skip) = (rest, skip.saturating_sub(part.outputs));
    }
    values.fill(0.0);
    Ok(())
}

#[inline(always)]
fn pack_panel<U: Unit>(values: &[f32], units: &mut [U]) {
    let inputs = values.len() / LANES;
    let mut squares = vec![[[0.0; LANES]; LANES]; U::INPUTS / LANES];
    let mut first = 0;
    for unit in units {
        for square in &mut squares {
            for (lanes, row) in square.iter_mut().zip(values.chunks_exact(inputs)) {
                let rest = row.get(first..).unwrap_or(&[]);
                *lanes = match rest.first_chunk() {
                    Some(whole) => *whole,
                    None => std::array::from_fn(|lane| *rest.get(lane).unwrap_or(&0.0)),
                };
            }
            transpose(square);
            first += LANES;
        }
        *unit = U::pack(squares.as_flattened());
    }
}

/// Four perfect shuffles, which vectorise where moving one value at a time would not.
#[inline(always)]
fn transpose(square: &mut [Lanes; LANES]) {
    #[inline(always)]
    fn shuffle(from: &[f32], to: &mut [f32]) {
        let (low, high) = from.split_at(from.len() / 2);
        for ((pair, low), high) in to.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
            *pair = [*low, *high];
        }
    }
    let mut other = [0.0; LANES * LANES];
    for _ in 0..2 {
        shuffle(square.as_flattened(), &mut other);
        shuffle(&other, square.as_flattened_mut());
    }
}
