//! `sdcp._native.sampling`. Whatever reads a row of the vocabulary runs without the GIL.

use std::borrow::Cow;
use std::path::PathBuf;

use numpy::ndarray::{Dimension, Ix1, Ix2};
use numpy::{PyArray, PyArrayMethods, PyReadonlyArray, PyUntypedArrayMethods};
use pyo3::create_exception;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use sdcp_core::sampling::rules::{self, Outcome};
use sdcp_core::sampling::{self as core, Error, draft};
use sdcp_core::suffix;

use crate::wire::{sized, token_ids};

create_exception!(sdcp._native.sampling, BadRows, PyValueError);
create_exception!(sdcp._native.sampling, BadLogits, PyValueError);

type Object<'py> = Bound<'py, PyAny>;

fn raise(error: Error) -> PyErr {
    match error {
        Error::BadRows(cause) => BadRows::new_err(cause),
        Error::BadLogits(cause) => BadLogits::new_err(cause),
        Error::BadArgument(cause) => PyValueError::new_err(cause),
        Error::Io(error) => error.into(),
    }
}

fn floats<'a, 'py, D: Dimension>(
    name: &str,
    object: &'a Object<'py>,
) -> PyResult<&'a Bound<'py, PyArray<f32, D>>> {
    let array = object.cast::<PyArray<f32, D>>().ok();
    array.filter(|array| array.is_aligned()).ok_or_else(|| {
        let rank = D::NDIM.unwrap_or(0);
        PyTypeError::new_err(format!(
            "{name} must be an aligned {rank}-dimensional float32 array"
        ))
    })
}

/// Runs `work` on the values in row order and the row width. Only a strided array is copied.
fn with_logits<D: Dimension, T: Send>(
    logits: &Object<'_>,
    work: impl FnOnce(&[f32], usize) -> core::Result<T> + Send,
) -> PyResult<T> {
    let array: PyReadonlyArray<f32, D> = floats("logits", logits)?.try_readonly()?;
    let vocab = array.shape().last().copied().unwrap_or(0);
    let view = array.as_array();
    let values = view
        .as_slice()
        .map_or_else(|| view.iter().copied().collect(), Cow::Borrowed);
    logits.py().detach(|| work(&values, vocab)).map_err(raise)
}

#[pyclass(frozen, module = "sdcp._native.sampling")]
struct Profile(core::Profile);

#[pymethods]
impl Profile {
    #[new]
    #[pyo3(signature = (temperature_milli=1000, top_k=0, top_p_milli=1000, min_p_micro=0))]
    fn new(
        temperature_milli: u64,
        top_k: u64,
        top_p_milli: u64,
        min_p_micro: u64,
    ) -> PyResult<Self> {
        core::Profile::new(temperature_milli, top_k, top_p_milli)
            .and_then(|profile| profile.with_min_p(min_p_micro))
            .map(Self)
            .map_err(raise)
    }
}

#[pyclass(frozen, module = "sdcp._native.sampling")]
struct Draws(core::Draws);

#[pymethods]
impl Draws {
    #[staticmethod]
    fn seeded(seed: u64, session: &[u8], round: u64) -> PyResult<Self> {
        let round = u32::try_from(round)
            .map_err(|_| PyValueError::new_err(format!("round {round} does not fit in 32 bits")))?;
        Ok(Self(core::Draws::seeded(
            seed,
            sized("session", session)?,
            round,
        )))
    }

    #[staticmethod]
    fn secure() -> Self {
        Self(core::Draws::secure())
    }

    fn uniform(&self, position: u32, purpose: u8) -> PyResult<f64> {
        self.0.uniform(position, purpose).map_err(raise)
    }
}

#[pyclass(frozen, module = "sdcp._native.sampling")]
struct DraftRows(core::DraftRows);

impl DraftRows {
    fn checked(
        tokens: &Object<'_>,
        build: impl FnOnce(Vec<u32>) -> core::Result<core::DraftRows> + Send,
    ) -> PyResult<Self> {
        let ids = token_ids(tokens)?;
        tokens.py().detach(|| build(ids)).map(Self).map_err(raise)
    }
}

#[pymethods]
impl DraftRows {
    #[staticmethod]
    fn mapped(path: PathBuf, tokens: &Object<'_>, vocab: usize) -> PyResult<Self> {
        Self::checked(tokens, |tokens| {
            core::DraftRows::mapped(&path, tokens, vocab)
        })
    }

    #[staticmethod]
    fn dense(data: PyBackedBytes, tokens: &Object<'_>, vocab: usize) -> PyResult<Self> {
        Self::checked(tokens, |tokens| core::DraftRows::dense(data, tokens, vocab))
    }

    #[staticmethod]
    fn sparse(data: PyBackedBytes, tokens: &Object<'_>, vocab: usize) -> PyResult<Self> {
        Self::checked(tokens, |tokens| {
            core::DraftRows::sparse(data, tokens, vocab)
        })
    }
}

#[pyfunction]
fn greedy_round(logits: &Object<'_>, tokens: &Object<'_>) -> PyResult<Outcome> {
    let tokens = token_ids(tokens)?;
    with_logits::<Ix2, _>(logits, |logits, vocab| {
        rules::greedy(logits, vocab, &tokens)
    })
}

#[pyfunction]
fn speculative_round(
    logits: &Object<'_>,
    rows: Option<&DraftRows>,
    profile: &Profile,
    draws: &Draws,
) -> PyResult<Outcome> {
    with_logits::<Ix2, _>(logits, |logits, vocab| {
        rules::speculative(
            logits,
            vocab,
            rows.map(|rows| &rows.0),
            &profile.0,
            &draws.0,
        )
    })
}

#[pyfunction]
fn coupled_key(seed: u64, prompt: &Object<'_>) -> PyResult<core::CoupledKey> {
    Ok(core::coupled_key(seed, &token_ids(prompt)?))
}

#[pyfunction]
fn coupled_round(
    logits: &Object<'_>,
    tokens: &Object<'_>,
    profile: &Profile,
    key: &[u8],
    index: u64,
) -> PyResult<Outcome> {
    let (tokens, key) = (token_ids(tokens)?, sized("key", key)?);
    with_logits::<Ix2, _>(logits, |logits, vocab| {
        rules::coupled(logits, vocab, &tokens, &profile.0, key, index)
    })
}

#[pyfunction]
fn draft_greedy(logits: &Object<'_>) -> PyResult<(usize, f64)> {
    with_logits::<Ix1, _>(logits, |logits, _| draft::greedy(logits))
}

#[pyfunction]
fn draft_coupled(
    logits: &Object<'_>,
    profile: &Profile,
    key: &[u8],
    index: u64,
) -> PyResult<(usize, f64)> {
    let key = sized("key", key)?;
    with_logits::<Ix1, _>(logits, |logits, _| {
        draft::coupled(logits, &profile.0, key, index)
    })
}

#[pyfunction]
fn draft_dense(
    logits: &Object<'_>,
    profile: &Profile,
    uniform: f64,
    row: &Object<'_>,
) -> PyResult<(usize, f64)> {
    let unusable = || PyValueError::new_err("row must be contiguous and writable");
    let mut row = floats::<Ix1>("row", row)?
        .try_readwrite()
        .map_err(|_| unusable())?;
    let row = row.as_slice_mut().map_err(|_| unusable())?;
    with_logits::<Ix1, _>(logits, |logits, _| {
        draft::dense(logits, &profile.0, uniform, row)
    })
}

#[pyfunction]
fn draft_sparse(
    logits: &Object<'_>,
    profile: &Profile,
    uniform: f64,
    top: usize,
) -> PyResult<(usize, f64, Vec<u8>)> {
    with_logits::<Ix1, _>(logits, |logits, _| {
        draft::sparse(logits, &profile.0, uniform, top)
    })
}

#[pyfunction]
fn logprobs(logits: &Object<'_>, token: u32, top: usize) -> PyResult<Vec<u8>> {
    with_logits::<Ix1, _>(logits, |logits, _| packed_logprobs(logits, token, top))
}

#[pyfunction]
fn ranked_logprobs(
    logits: &Object<'_>,
    tokens: &Object<'_>,
    top: usize,
) -> PyResult<(Vec<Vec<u8>>, Vec<usize>)> {
    let tokens = token_ids(tokens)?;
    with_logits::<Ix2, _>(logits, |logits, vocab| {
        if vocab == 0 || logits.len() / vocab != tokens.len() {
            return Err(Error::BadArgument("each token needs one row".into()));
        }
        std::iter::zip(logits.chunks_exact(vocab), tokens)
            .map(|(row, token)| Ok((packed_logprobs(row, token, top)?, core::rank(row, token))))
            .collect()
    })
}

fn packed_logprobs(logits: &[f32], token: u32, top: usize) -> core::Result<Vec<u8>> {
    let words = core::logprobs(logits, token, top)?
        .into_iter()
        .flat_map(|(token, logprob)| [token, logprob.to_bits()]);
    Ok(words.flat_map(u32::to_le_bytes).collect())
}

#[pyclass(module = "sdcp._native.sampling")]
struct SuffixIndex(suffix::SuffixIndex);

#[pymethods]
impl SuffixIndex {
    #[new]
    fn new(tokens: &Object<'_>) -> PyResult<Self> {
        let (mut index, ids) = (Self(suffix::SuffixIndex::default()), token_ids(tokens)?);
        // A prompt can be long, whereas `extend` gets a round's few tokens.
        tokens
            .py()
            .detach(|| index.0.extend(&ids))
            .ok_or_else(too_many_tokens)?;
        Ok(index)
    }

    fn extend(&mut self, tokens: &Object<'_>) -> PyResult<()> {
        self.0
            .extend(&token_ids(tokens)?)
            .ok_or_else(too_many_tokens)
    }

    #[pyo3(signature = (limit, draft = Vec::new()))]
    fn continuation(&self, limit: usize, draft: Vec<u32>) -> (Vec<u32>, usize) {
        self.0.continuation(&draft, limit)
    }
}

fn too_many_tokens() -> PyErr {
    PyValueError::new_err(format!(
        "an index holds at most {} tokens",
        suffix::MAX_TOKENS
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("BadRows", module.py().get_type::<BadRows>())?;
    module.add("BadLogits", module.py().get_type::<BadLogits>())?;
    module.add_class::<Profile>()?;
    module.add_class::<Draws>()?;
    module.add_class::<DraftRows>()?;
    module.add_class::<SuffixIndex>()?;
    module.add_function(wrap_pyfunction!(greedy_round, module)?)?;
    module.add_function(wrap_pyfunction!(speculative_round, module)?)?;
    module.add_function(wrap_pyfunction!(coupled_key, module)?)?;
    module.add_function(wrap_pyfunction!(coupled_round, module)?)?;
    module.add_function(wrap_pyfunction!(draft_greedy, module)?)?;
    module.add_function(wrap_pyfunction!(draft_coupled, module)?)?;
    module.add_function(wrap_pyfunction!(draft_dense, module)?)?;
    module.add_function(wrap_pyfunction!(draft_sparse, module)?)?;
    module.add_function(wrap_pyfunction!(ranked_logprobs, module)?)?;
    module.add_function(wrap_pyfunction!(logprobs, module)?)
}
