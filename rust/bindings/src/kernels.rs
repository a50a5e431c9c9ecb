//! `sdcp._native.kernels`. The stub file documents each call.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use numpy::{
    PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sdcp_kernels::{self as kernels, Error, Isa, Job, Part, Precision, Source};

/// A file, an offset, a dtype, a number of rows and the size of paired heads.
type StoredPart = (PathBuf, u64, String, usize, usize);

fn raise(error: Error) -> PyErr {
    match error {
        Error::Invalid(cause) => PyValueError::new_err(cause),
        Error::Io(error) => error.into(),
    }
}

fn precision_named(name: &str) -> PyResult<Precision> {
    Precision::named(name)
        .ok_or_else(|| PyValueError::new_err(format!("the kernels have no dtype {name}")))
}

/// A new array, filled without the GIL.
fn filled(
    py: Python<'_>,
    shape: [usize; 2],
    fill: impl FnOnce(&mut [f32]) -> Result<(), Error> + Send,
) -> PyResult<Bound<'_, PyArray2<f32>>> {
    let array = PyArray2::zeros(py, shape, false);
    let mut writable = array.readwrite();
    let values = writable.as_slice_mut()?;
    py.detach(|| fill(values)).map_err(raise)?;
    Ok(array)
}

#[pyfunction]
fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

#[pyclass(frozen, module = "sdcp._native.kernels")]
struct Cpu(kernels::Cpu);

#[pymethods]
impl Cpu {
    #[new]
    #[pyo3(signature = (threads = 0, instruction_set = None))]
    fn new(threads: usize, instruction_set: Option<&str>) -> PyResult<Self> {
        let named = |isa: &Isa| instruction_set.is_none_or(|name| name == isa.name());
        let isa = Isa::available().into_iter().find(named).ok_or_else(|| {
            let known = instruction_sets().join(", ");
            PyValueError::new_err(format!("this CPU's instruction sets are {known}"))
        })?;
        let threads = match threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            _ => threads,
        };
        Ok(Self(kernels::Cpu { isa, threads }))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.0.threads
    }

    #[getter]
    fn instruction_set(&self) -> &'static str {
        self.0.isa.name()
    }
}

#[pyclass(frozen, module = "sdcp._native.kernels")]
struct Matrix(Arc<kernels::Matrix>);

impl Matrix {
    fn packed(cpu: &Bound<'_, Cpu>, parts: &[Part], inputs: usize, dtype: &str) -> PyResult<Self> {
        let floats = (dtype != "stored")
            .then(|| precision_named(dtype))
            .transpose()?;
        let (py, cpu) = (cpu.py(), cpu.get().0);
        let matrix = py.detach(|| kernels::Matrix::pack(cpu, parts, inputs, floats));
        Ok(Self(Arc::new(matrix.map_err(raise)?)))
    }
}

#[pymethods]
impl Matrix {
    #[staticmethod]
    fn read(
        cpu: &Bound<'_, Cpu>,
        parts: Vec<StoredPart>,
        inputs: usize,
        dtype: &str,
    ) -> PyResult<Self> {
        let open = |(path, offset, stored, outputs, paired_head): StoredPart| {
            let source = Source::File {
                file: File::open(path)?,
                offset,
            };
            Ok(Part {
                source,
                stored: precision_named(&stored)?,
                outputs,
                paired_head,
            })
        };
        let parts = parts.into_iter().map(open).collect::<PyResult<Vec<_>>>()?;
        Self::packed(cpu, &parts, inputs, dtype)
    }

    #[staticmethod]
    fn pack(
        cpu: &Bound<'_, Cpu>,
        rows: PyReadonlyArray2<u8>,
        stored: &str,
        dtype: &str,
    ) -> PyResult<Self> {
        let stored = precision_named(stored)?;
        let inputs = rows.shape()[1] / if stored == Precision::F32 { 4 } else { 2 };
        let part = Part {
            source: Source::Memory(row_major(&rows)?),
            stored,
            outputs: rows.shape()[0],
            paired_head: 0,
        };
        Self::packed(cpu, &[part], inputs, dtype)
    }

    fn apply<'py>(
        &self,
        cpu: &Bound<'py, Cpu>,
        rows: PyReadonlyArray2<f32>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (py, cpu, values) = (cpu.py(), cpu.get().0, row_major(&rows)?);
        filled(py, [rows.shape()[0], self.0.outputs()], |out| {
            self.0.apply(cpu, values, out)
        })
    }

    fn look_up<'py>(
        &self,
        py: Python<'py>,
        outputs: Vec<u32>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        filled(py, [outputs.len(), self.0.inputs()], |rows| {
            self.0.look_up(&outputs, rows)
        })
    }
}

fn row_major<'a, T: numpy::Element>(array: &'a PyReadonlyArray2<T>) -> PyResult<&'a [T]> {
    if !array.is_c_contiguous() {
        return Err(PyValueError::new_err("the array must be C-contiguous"));
    }
    Ok(array.as_slice()?)
}

fn vector(value: &Bound<'_, PyAny>) -> PyResult<Vec<f32>> {
    Ok(value
        .extract::<PyReadonlyArray1<f32>>()?
        .as_array()
        .to_vec())
}

fn optional_vector(value: &Bound<'_, PyAny>) -> PyResult<Option<Vec<f32>>> {
    (!value.is_none()).then(|| vector(value)).transpose()
}

fn matrix(value: &Bound<'_, PyAny>) -> PyResult<Arc<kernels::Matrix>> {
    Ok(value.cast::<Matrix>()?.get().0.clone())
}

fn layer(value: &Bound<'_, PyAny>) -> PyResult<kernels::Layer> {
    let projection = |name: &str| -> PyResult<_> {
        let pair = value.getattr(name)?;
        let weights = matrix(&pair.getattr("weights")?)?;
        Ok(kernels::Projection {
            weights,
            bias: optional_vector(&pair.getattr("bias")?)?,
        })
    };
    Ok(kernels::Layer {
        attention_norm: vector(&value.getattr("attention_norm")?)?,
        qkv: projection("qkv")?,
        query_norm: optional_vector(&value.getattr("query_norm")?)?,
        key_norm: optional_vector(&value.getattr("key_norm")?)?,
        window: value.getattr("window")?.extract()?,
        output: projection("output")?,
        mlp_norm: vector(&value.getattr("mlp_norm")?)?,
        gate_up: projection("gate_up")?,
        down: projection("down")?,
    })
}

#[pyclass(module = "sdcp._native.kernels")]
struct Kv(kernels::Kv);

#[pymethods]
impl Kv {
    fn read_block(&self, block: usize, mut out: PyReadwriteArray1<u8>) -> PyResult<()> {
        let (py, out) = (out.py(), out.as_slice_mut()?);
        py.detach(|| self.0.read_block(block, out)).map_err(raise)
    }

    fn write_block(&mut self, block: usize, data: PyReadonlyArray1<u8>) -> PyResult<()> {
        let (py, data) = (data.py(), data.as_slice()?);
        py.detach(|| self.0.write_block(block, data)).map_err(raise)
    }
}

#[pyclass(module = "sdcp._native.kernels")]
struct Llama(kernels::Llama);

#[pymethods]
impl Llama {
    #[new]
    fn new(config: &Bound<'_, PyAny>, weights: &Bound<'_, PyAny>, half_kv: bool) -> PyResult<Self> {
        let shape = kernels::Shape {
            heads: config.getattr("heads")?.extract()?,
            kv_heads: config.getattr("kv_heads")?.extract()?,
            epsilon: config.getattr("epsilon")?.extract()?,
            frequencies: vector(&config.getattr("frequencies")?)?,
            rope_gain: config.getattr("rope_gain")?.extract()?,
            half_kv,
        };
        let layers = weights
            .getattr("layers")?
            .try_iter()?
            .map(|each| layer(&each?));
        let model = kernels::Llama::new(
            shape,
            matrix(&weights.getattr("embedding")?)?,
            layers.collect::<PyResult<_>>()?,
            vector(&weights.getattr("norm")?)?,
            matrix(&weights.getattr("head")?)?,
        );
        model.map(Self).map_err(raise)
    }

    #[getter]
    fn block_bytes(&self) -> usize {
        self.0.kv_shape().block_bytes()
    }

    fn new_kv(&self, blocks: usize) -> PyResult<Kv> {
        kernels::Kv::new(self.0.kv_shape(), blocks)
            .map(Kv)
            .map_err(raise)
    }

    fn score<'py>(
        &mut self,
        cpu: &Bound<'py, Cpu>,
        kv: &mut Kv,
        jobs: Vec<(Vec<u32>, usize, Vec<u32>, usize)>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let jobs: Vec<Job> = jobs
            .iter()
            .map(|(blocks, start, tokens, rows)| Job {
                blocks,
                start: *start,
                tokens,
                rows: *rows,
            })
            .collect();
        // A job that asks for more is refused below, but must not size the array first.
        let rows = jobs.iter().map(|job| job.rows.min(job.tokens.len())).sum();
        let (py, cpu) = (cpu.py(), cpu.get().0);
        filled(py, [rows, self.0.vocab()], |logits| {
            self.0.score(cpu, &mut kv.0, &jobs, logits)
        })
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("BLOCK_TOKENS", kernels::BLOCK_TOKENS)?;
    module.add_function(wrap_pyfunction!(instruction_sets, module)?)?;
    module.add_class::<Cpu>()?;
    module.add_class::<Matrix>()?;
    module.add_class::<Kv>()?;
    module.add_class::<Llama>()
}
