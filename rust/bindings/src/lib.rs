//! `sdcp._native`: the only code that sees Python types.

mod kernels;
mod sampling;
mod wire;

use pyo3::prelude::*;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[pymodule]
fn _native(root: &Bound<'_, PyModule>) -> PyResult<()> {
    let parts: [(&str, Register); 3] = [
        ("kernels", kernels::register),
        ("sampling", sampling::register),
        ("wire", wire::register),
    ];
    let loaded = root.py().import("sys")?.getattr("modules")?;
    for (name, register) in parts {
        let path = format!("sdcp._native.{name}");
        let module = PyModule::new(root.py(), &path)?;
        register(&module)?;
        root.add(name, &module)?;
        // An extension module is no package, so `import sdcp._native.wire` needs this entry.
        loaded.set_item(path, module)?;
    }
    root.add("__version__", env!("CARGO_PKG_VERSION"))
}
