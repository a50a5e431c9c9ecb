//! Packed weights. A *panel* is all the units of sixteen outputs. A *strip* is the panels that a
//! tile takes at once, with their units interleaved: one stream from memory is faster than two.

use std::ops::Range;

use crate::formats::Unit;
use crate::memory::Buffer;
use crate::pack::{Part, strips};
use crate::pool::Cpu;
use crate::precision::{Precision, for_precision};
use crate::simd::LANES;
use crate::{Error, require};

/// The packed weights of one linear layer.
pub struct Matrix {
    pub(crate) bands: Vec<Band>,
    /// The panels in a strip, which depend on the instruction set.
    strip_panels: usize,
    outputs: usize,
    inputs: usize,
}

/// A run of outputs with one precision. A file may store queries, keys and values differently.
pub(crate) struct Band {
    pub strips: Buffer,
    pub precision: Precision,
    pub outputs: Range<usize>,
}

impl Matrix {
    /// Stacks the outputs of `parts`. Floats are rounded to `floats`, if that is given; quantised
    /// blocks keep their values whatever it is.
    pub fn pack(
        cpu: Cpu,
        parts: &[Part],
        inputs: usize,
        floats: Option<Precision>,
    ) -> Result<Self, Error> {
        let outputs = parts
            .iter()
            .fold(0usize, |sum, part| sum.saturating_add(part.outputs));
        let sides = 1..1 << 28;
        require(
            sides.contains(&outputs) && sides.contains(&inputs),
            "a matrix is empty or too large",
        )?;
        let readable = parts.iter().all(|part| part.stored != Precision::Int8);
        require(readable, "weights must be stored as floats or as blocks")?;
        require(
            !floats.is_some_and(Precision::has_blocks),
            "floats are not packed as blocks",
        )?;
        let packed_as = |part: &Part| match floats {
            Some(precision) if !part.stored.has_blocks() => precision,
            _ => part.stored,
        };
        let (mut bands, mut first) = (Vec::new(), 0);
        for parts in parts.chunk_by(|a, b| packed_as(a) == packed_as(b)) {
            let precision = packed_as(&parts[0]);
            let outputs = first..first + parts.iter().map(|part| part.outputs).sum::<usize>();
            first = outputs.end;
            if !outputs.is_empty() {
                let strips = strips(cpu, parts, inputs, precision)?;
                bands.push(Band {
                    strips,
                    precision,
                    outputs,
                });
            }
        }
        Ok(Self {
            bands,
            strip_panels: cpu.isa.tile_shape().1,
            outputs,
            inputs,
        })
    }

    pub(crate) fn check(&self, cpu: Cpu) -> Result<(), Error> {
        require(
            self.strip_panels == cpu.isa.tile_shape().1,
            "the weights were packed for another instruction set",
        )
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
            let at = self
                .bands
                .partition_point(|band| band.outputs.end <= output as usize);
            let band = &self.bands[at];
            let output = output as usize - band.outputs.start;
            let (panel, width) = (output / LANES, self.strip_panels);
            for_precision!(band.precision, |U| {
                let strip = panel / width * self.inputs.div_ceil(U::INPUTS) * width;
                let units = band.strips.items::<U>()[strip + panel % width..]
                    .iter()
                    .step_by(width);
                for (unit, values) in units.zip(row.chunks_mut(U::INPUTS)) {
                    unit.unpack(output % LANES, values);
                }
            });
        }
        Ok(())
    }
}
