//! `sdcp._native.wire`: the codec and digests. They keep the GIL, as a call takes microseconds.

use pyo3::create_exception;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyInt, PyList, PyString, PyTuple};
use sdcp_core::codec::schema::{KINDS, RULES, Rule, Type};
use sdcp_core::codec::{self, MAX_DEPTH, Value, Writer};
use sdcp_core::digest;

create_exception!(sdcp._native.wire, DecodeError, PyValueError);
create_exception!(sdcp._native.wire, ContractError, DecodeError);

/// Token ids as the chain and the samplers take them.
pub fn token_ids(tokens: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    let id = |token: Bound<'_, PyAny>| {
        token.extract::<u32>().map_err(|error| {
            if error.is_instance_of::<PyOverflowError>(token.py()) {
                PyValueError::new_err(format!("token id {token} does not fit in 32 unsigned bits"))
            } else {
                error
            }
        })
    };
    match tokens.cast::<PyList>() {
        Ok(list) => list.iter().map(id).collect(),
        Err(_) => tokens.try_iter()?.map(|token| id(token?)).collect(),
    }
}

pub fn sized<'a, const N: usize>(name: &str, bytes: &'a [u8]) -> PyResult<&'a [u8; N]> {
    bytes.try_into().map_err(|_| {
        PyValueError::new_err(format!("{name} must be {N} bytes, not {}", bytes.len()))
    })
}

fn write(out: &mut Writer, value: &Bound<'_, PyAny>, depth: usize) -> PyResult<()> {
    if depth > MAX_DEPTH {
        return Err(PyValueError::new_err(format!(
            "cannot encode nesting deeper than {MAX_DEPTH}"
        )));
    }
    // A bool is an int to Python, so it goes first.
    if let Ok(flag) = value.cast_exact::<PyBool>() {
        out.bool(flag.is_true());
    } else if value.is_exact_instance_of::<PyInt>() || value.is_instance_of::<PyInt>() {
        match value.extract() {
            Ok(unsigned) => out.uint(unsigned),
            Err(_) => (value.extract().ok().and_then(|signed| out.int(signed)))
                .ok_or_else(|| PyValueError::new_err("cannot encode an integer over 64 bits"))?,
        }
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        out.bytes(bytes.as_bytes());
    } else if let Ok(text) = value.cast::<PyString>() {
        out.text(text.to_str()?);
    } else if let Ok(list) = value.cast::<PyList>() {
        out.array(list.iter(), |out, item| write(out, &item, depth + 1))?;
    } else if let Ok(dict) = value.cast::<PyDict>() {
        let items: Vec<_> = dict.iter().collect();
        let mut entries = Vec::with_capacity(items.len());
        for (key, item) in &items {
            let text = key
                .cast::<PyString>()
                .map_err(|_| unsupported("a key", key))?;
            entries.push((text.to_str()?, item));
        }
        out.map(&mut entries, |out, item| write(out, item, depth + 1))?;
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        out.array(tuple.iter(), |out, item| write(out, &item, depth + 1))?;
    } else {
        return Err(unsupported("a value", value));
    }
    Ok(())
}

fn unsupported(what: &str, value: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!("cannot encode {what} of {}", value.get_type()))
}

fn encoded(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let mut out = Writer::default();
    write(&mut out, value, 0)?;
    Ok(out.finish())
}

/// A rule's keys, interned once so that a decoded dict costs no string and no hashing.
fn keys(py: Python<'_>, rule: &'static Rule) -> &'static [Py<PyString>] {
    static KEYS: PyOnceLock<Vec<Vec<Py<PyString>>>> = PyOnceLock::new();
    let intern = |rule: &&Rule| {
        let members = rule.members.iter();
        members
            .map(|member| PyString::intern(py, member.key).unbind())
            .collect()
    };
    let index = RULES.iter().position(|&other| std::ptr::eq(other, rule));
    &KEYS.get_or_init(py, || RULES.iter().map(intern).collect())[index.expect("RULES is complete")]
}

fn to_python<'py>(py: Python<'py>, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
    Ok(match value {
        Value::Uint(number) => PyInt::new(py, number).into_any(),
        Value::Int(number) => PyInt::new(py, number).into_any(),
        Value::Bool(flag) => PyBool::new(py, *flag).to_owned().into_any(),
        Value::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
        Value::Text(text) => PyString::new(py, text).into_any(),
        Value::Array(items) => PyList::new(py, items.iter().map(Decoded))?.into_any(),
        Value::Map(rule, members) => {
            let (dict, keys) = (PyDict::new(py), keys(py, rule));
            for (index, member) in members {
                dict.set_item(&keys[*index], to_python(py, member)?)?;
            }
            dict.into_any()
        }
    })
}

/// Lets a list be filled in place.
struct Decoded<'a>(&'a Value<'a>);

impl<'py> IntoPyObject<'py> for Decoded<'_> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        to_python(py, self.0)
    }
}

fn schema(kind: &str) -> PyResult<&'static Type> {
    let found = KINDS.iter().find(|(name, _)| *name == kind);
    found
        .map(|(_, schema)| schema)
        .ok_or_else(|| PyValueError::new_err(format!("no kind of message is called {kind:?}")))
}

fn raise(kind: &str, error: codec::DecodeError) -> PyErr {
    if error.is_bad_contract() {
        ContractError::new_err(format!("{kind}{error}"))
    } else {
        DecodeError::new_err(format!("{kind}{error}"))
    }
}

#[pyfunction]
fn encode<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(value.py(), &encoded(value)?))
}

#[pyfunction]
fn decode<'py>(py: Python<'py>, kind: &str, data: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    to_python(
        py,
        &codec::decode(schema(kind)?, data).map_err(|e| raise(kind, e))?,
    )
}

#[pyfunction]
fn decode_sequence<'py>(
    py: Python<'py>,
    kind: &str,
    data: &[u8],
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    codec::decode_sequence(schema(kind)?, data)
        .map(|message| to_python(py, &message.map_err(|e| raise(kind, e))?))
        .collect()
}

#[pyfunction]
fn contract_digest(contract: &Bound<'_, PyAny>) -> PyResult<digest::Hash> {
    Ok(digest::contract_digest(&encoded(contract)?))
}

#[pyfunction]
fn chain_start(contract_digest: &[u8], prompt: &Bound<'_, PyAny>) -> PyResult<digest::Hash> {
    Ok(digest::chain_start(
        sized("contract_digest", contract_digest)?,
        &token_ids(prompt)?,
    ))
}

#[pyfunction]
fn chain_extend(digest: &[u8], tokens: &Bound<'_, PyAny>) -> PyResult<digest::Hash> {
    Ok(digest::chain_extend(
        sized("digest", digest)?,
        &token_ids(tokens)?,
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DecodeError", module.py().get_type::<DecodeError>())?;
    module.add("ContractError", module.py().get_type::<ContractError>())?;
    module.add_function(wrap_pyfunction!(encode, module)?)?;
    module.add_function(wrap_pyfunction!(decode, module)?)?;
    module.add_function(wrap_pyfunction!(decode_sequence, module)?)?;
    module.add_function(wrap_pyfunction!(contract_digest, module)?)?;
    module.add_function(wrap_pyfunction!(chain_start, module)?)?;
    module.add_function(wrap_pyfunction!(chain_extend, module)?)
}
