//! Reads stored weights, and rearranges them into panels and strips.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::formats::ggml::{Fields, FromStored};
use crate::formats::{FromFloats, Unit};
use crate::memory::{Buffer, Disjoint, Scratch};
use crate::pool::Cpu;
use crate::precision::{Precision, for_precision};
use crate::simd::{LANES, Lanes, vectorised};
use crate::{Error, require};

thread_local! {
    /// One output's bytes, and a panel's floats.
    static UNPACKED: RefCell<(Scratch, Scratch)> = RefCell::default();
}

/// Where a part's weights are read from.
pub enum Source<'a> {
    Memory(&'a [u8]),
    /// Read piece by piece rather than mapped, so that the process never holds the weights twice.
    File {
        file: File,
        offset: u64,
    },
}

/// A stored tensor: one row of weights for each output.
pub struct Part<'a> {
    pub source: Source<'a>,
    pub stored: Precision,
    pub outputs: usize,
    /// If not 0, the size of heads whose rows are stored with RoPE's pairs side by side, as in
    /// GGUF's Llama files. They are packed with each pair half a head apart.
    pub paired_head: usize,
}

impl Part<'_> {
    fn read_row(&self, output: usize, bytes: &mut [u8]) -> io::Result<()> {
        let row = match self.paired_head {
            0 => output,
            size => output / size * size + output % (size / 2) * 2 + output % size / (size / 2),
        };
        let at = row * bytes.len();
        match &self.source {
            Source::Memory(all) => io::Read::read_exact(&mut all.get(at..).unwrap_or(&[]), bytes),
            Source::File { file, offset } => file.read_exact_at(bytes, offset + at as u64),
        }
    }

    #[inline(always)]
    fn read_floats(
        &self,
        output: usize,
        values: &mut [f32],
        space: &mut Scratch,
    ) -> io::Result<()> {
        if self.stored == Precision::F32 {
            return self.read_row(output, bytemuck::cast_slice_mut(values));
        }
        let halves = space.take::<u16>(values.len());
        self.read_row(output, bytemuck::cast_slice_mut(halves))?;
        if self.stored == Precision::F16 {
            bytemuck::cast_slice::<u16, f16>(halves).convert_to_f32_slice(values);
        } else {
            for (value, bits) in values.iter_mut().zip(halves) {
                *value = f32::from_bits(u32::from(*bits) << 16);
            }
        }
        Ok(())
    }
}

/// The strips of `parts`, stacked. If `precision` has blocks, it is the one that they are stored in.
pub(crate) fn strips(
    cpu: Cpu,
    parts: &[Part],
    inputs: usize,
    precision: Precision,
) -> Result<Buffer, Error> {
    let whole_heads = |part: &Part| match part.paired_head {
        0 => true,
        size => size.is_multiple_of(2) && part.outputs.is_multiple_of(size),
    };
    require(
        parts.iter().all(whole_heads),
        "paired rows do not make whole heads",
    )?;
    for_precision!(
        precision,
        |U| from_floats::<U>(cpu, parts, inputs),
        from_blocks::<U>(cpu, parts, inputs)
    )
}

fn from_floats<U: FromFloats>(cpu: Cpu, parts: &[Part], inputs: usize) -> Result<Buffer, Error> {
    each_panel(cpu, parts, inputs, |panel, units: &mut [U]| {
        UNPACKED.with_borrow_mut(|(space, values)| {
            let values = values.take(LANES * inputs);
            let (mut rows, mut outputs) = (values.chunks_mut(inputs), outputs_of(parts, panel));
            vectorised!(cpu.isa, |_| rows.try_for_each(|row| match outputs.next() {
                Some((part, output)) => part.read_floats(output, row, space),
                None => {
                    row.fill(0.0);
                    Ok(())
                }
            }))?;
            vectorised!(cpu.isa, |_| pack_panel(values, units));
            Ok(())
        })
    })
}

fn from_blocks<U: FromStored>(cpu: Cpu, parts: &[Part], inputs: usize) -> Result<Buffer, Error> {
    require(
        inputs.is_multiple_of(U::INPUTS),
        "a row of weights is not made of whole blocks",
    )?;
    each_panel(cpu, parts, inputs, |panel, units: &mut [U]| {
        UNPACKED.with_borrow_mut(|(space, _)| {
            let bytes = space.take(units.len() * U::BYTES);
            for (lane, (part, output)) in outputs_of(parts, panel).enumerate() {
                part.read_row(output, bytes)?;
                for (unit, stored) in units.iter_mut().zip(bytes.chunks_exact(U::BYTES)) {
                    unit.set(lane, Fields(stored));
                }
            }
            Ok(())
        })
    })
}

/// Has each panel filled, from zeros, and puts it in its strip.
fn each_panel<U: Unit>(
    cpu: Cpu,
    parts: &[Part],
    inputs: usize,
    fill: impl Fn(usize, &mut [U]) -> io::Result<()> + Sync,
) -> Result<Buffer, Error> {
    let outputs: usize = parts.iter().map(|part| part.outputs).sum();
    let (units, width) = (inputs.div_ceil(U::INPUTS), cpu.isa.tile_shape().1);
    let strips = outputs.div_ceil(LANES * width);
    let mut buffer = Buffer::zeroed(strips * units * width * size_of::<U>())?;
    let packed = Disjoint::new(buffer.items_mut::<U>());
    let failure = OnceLock::new();
    cpu.take_turn().run(strips, |number| {
        // SAFETY: each task has a strip of its own.
        let strip = unsafe { packed.part(number * units * width..(number + 1) * units * width) };
        for within in 0..width {
            let mut panel = vec![U::zeroed(); units];
            if let Err(error) = fill(number * width + within, &mut panel) {
                drop(failure.set(error));
            }
            for (units, unit) in strip.chunks_exact_mut(width).zip(panel) {
                units[within] = unit;
            }
        }
    });
    failure
        .into_inner()
        .map_or(Ok(buffer), |error| Err(error.into()))
}

/// The part, and the row in it, of each of a panel's outputs.
fn outputs_of<'a>(parts: &'a [Part], panel: usize) -> impl Iterator<Item = (&'a Part<'a>, usize)> {
    let mut skip = panel * LANES;
    let all = parts.iter().flat_map(move |part| {
        let first = skip;
        skip = skip.saturating_sub(part.outputs);
        (first..part.outputs).map(move |output| (part, output))
    });
    all.take(LANES)
}

#[inline(always)]
fn pack_panel<U: FromFloats>(values: &[f32], units: &mut [U]) {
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
