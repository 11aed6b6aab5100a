//! Settings by name.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;

use super::dev_comms::function;
use crate::catalog::Catalog;
use crate::fixture::{Context, refuses_each};

type Handle = *mut c_void;
type Text = *const c_char;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> ResultCode;

pub fn register(catalog: &mut Catalog) {
    catalog
        .add("parameters::by_key_and_by_handle", 1, by_key_and_by_handle)
        .set("NCCL_BUFFSIZE", "0x10000")
        .set("NCCL_PXN_DISABLE", "yes")
        .set("NCCL_GRAPH_REGISTER", "7")
        .set("NCCL_IB_HCA", "^absent")
        .oxccl_only();
}

fn by_key_and_by_handle(cx: &Context) -> Result<()> {
    type Lookup = unsafe extern "C" fn(Text, *mut Text, *mut c_int) -> ResultCode;
    type Raw = unsafe extern "C" fn(Handle, *mut u8, c_int, *mut c_int) -> ResultCode;
    type List = unsafe extern "C" fn(*mut *const Text, *mut c_int) -> ResultCode;
    type Bind = unsafe extern "C" fn(*mut Handle, Text) -> ResultCode;
    // SAFETY: these are the calls' types, and each pointer is valid or NULL, which must be refused.
    unsafe {
        let (look_up, bind): (Lookup, Bind) =
            (function(cx, "ncclParamGetParameter")?, function(cx, "ncclParamBind")?);
        let (as_u32, as_i8): (Getter<u32>, Getter<i8>) =
            (function(cx, "ncclParamGetU32")?, function(cx, "ncclParamGetI8")?);
        let (as_text, as_bytes): (Getter<Text>, Raw) =
            (function(cx, "ncclParamGetStr")?, function(cx, "ncclParamGet")?);
        let (mut keys, mut count) = (ptr::null(), 0);
        let list: List = function(cx, "ncclParamGetAllParameterKeys")?;
        cx.api.check("listing the keys", list(&mut keys, &mut count))?;
        let keys = slice::from_raw_parts(keys, count as usize);

        let mut handles = Vec::new();
        for (key, want, number) in [
            (c"NCCL_BUFFSIZE", c"0x10000", Some(65536)),
            (c"NCCL_PXN_DISABLE", c"yes", Some(1)),
            // That value is ignored, and the next variable is not set.
            (c"NCCL_GRAPH_REGISTER", c"1", Some(1)),
            (c"OXCCL_SLOW_WARNING", c"10", Some(10)),
            (c"NCCL_IB_HCA", c"^absent", None),
        ] {
            cx.case(format_args!("{key:?}"));
            ensure!(keys.iter().any(|&it| CStr::from_ptr(it) == key), "it is not listed");
            let (mut text, mut length, mut handle) = (ptr::null(), 0, ptr::null_mut());
            cx.api.check("looking it up", look_up(key.as_ptr(), &mut text, &mut length))?;
            let got = (CStr::from_ptr(text), length as usize);
            ensure!(got == (want, want.count_bytes()), "it is {got:?}, want {want:?}");
            cx.api.check("binding it", bind(&mut handle, key.as_ptr()))?;
            cx.api.check("reading its text", as_text(handle, &mut text))?;
            let (mut bytes, mut value) = ([0xff; 8], 0);
            cx.api
                .check("reading its bytes", as_bytes(handle, bytes.as_mut_ptr(), 8, &mut length))?;
            let got = (CStr::from_ptr(text), &bytes[..length as usize]);
            ensure!(got == (want, want.to_bytes_with_nul()), "its handle gives {got:?}");
            let got = (as_u32(handle, &mut value) == ResultCode::SUCCESS).then_some(value);
            ensure!(got == number, "as a number it is {got:?}, want {number:?}");
            handles.push(handle);
        }
        refuses_each(
            cx,
            &[
                ("an unknown key", &|| bind(&mut ptr::null_mut(), c"NCCL_ABSENT".as_ptr())),
                ("a NULL key", &|| look_up(ptr::null(), &mut ptr::null(), &mut 0)),
                ("a NULL handle", &|| as_u32(ptr::null_mut(), &mut 0)),
                ("a number that does not fit", &|| as_i8(handles[0], &mut 0)),
                ("a short buffer", &|| as_bytes(handles[0], [0; 7].as_mut_ptr(), 7, &mut 0)),
            ],
        )
    }
}
