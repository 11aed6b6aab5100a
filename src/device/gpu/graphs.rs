//! The nodes that order a captured graph's launches with those outside it.
//!
//! A graph waits for events before its first launch, and records one after its last. But nobody
//! says which launch is the last, so the record has to move on with each one.
//!
//! On CUDA it is a leaf beside the application's nodes. HIP would launch the kernels of such a
//! graph one by one, so there it lies in line. The application's streams and events remember the
//! node that a launch ends with, so that node must stay: it is an empty kernel behind the record,
//! and takes the launch's place once the record moves on.
//!
//! ```text
//! wait -> launch 1 -> record -> empty
//! wait -> launch 1 (was empty) -> the application's nodes -> launch 2 -> record -> empty
//! ```
//!
//! Graphs and nodes come from the runtime, and stay valid while the capture lasts.

use std::collections::{HashSet, VecDeque};
use std::ffi::c_uint;
use std::ptr::{null, null_mut};

use super::api::{self, KernelParameters, LinearTable, RawHandle, call, get};
use super::device::Gpu;
use super::driver::Api;
use crate::device::{Capture, Device, Event, GraphRecord, Launch};
use crate::error::{Error, Result};

/// To be used with the GPU current.
pub struct GraphEditor<'a> {
    pub gpu: &'a Gpu,
    pub capture: Capture,
}

impl GraphEditor<'_> {
    pub fn wait(&self, event: &Event) -> Result<()> {
        let (api, graph, after) = (self.api(), self.capture.graph, self.frontier()?);
        // SAFETY: see the module; the list outlives the call.
        let wait =
            unsafe { get!(api.add_wait_node(graph, after.as_ptr(), after.len(), event.handle())) }?;
        self.update_frontier(wait, api::SET_DEPENDENCIES)
    }

    pub fn follow(&self, node: RawHandle) -> Result<()> {
        // Even a redundant edge is a fork to HIP.
        if let Some(hip) = &self.gpu.binding.driver.hip
            && self.follows(&hip.linear, node)?
        {
            return Ok(());
        }
        self.update_frontier(node, api::ADD_DEPENDENCIES)
    }

    pub fn record_as_leaf(
        &self,
        event: &Event,
        earlier: Option<GraphRecord>,
    ) -> Result<GraphRecord> {
        let end = self.last_node()?;
        let Some(earlier) = earlier else {
            return Ok(GraphRecord { record: self.add_record(event, &[end])?, end, kernel: None });
        };
        // A graph that allocates memory refuses this, and the edge is only redundant.
        let _ = self.remove_edge(earlier.end, earlier.record);
        self.add_edge(end, earlier.record)?;
        Ok(GraphRecord { end, ..earlier })
    }

    pub fn record_in_line(
        &self,
        linear: &Api<LinearTable>,
        event: &Event,
        earlier: Option<GraphRecord>,
        after_kernel: bool,
    ) -> Result<GraphRecord> {
        let kernel = after_kernel.then(|| self.last_node()).transpose()?;
        let record = self.add_record(event, &self.frontier()?)?;
        self.update_frontier(record, api::SET_DEPENDENCIES)?;
        if after_kernel {
            self.gpu.launch(&Launch::EMPTY, self.capture.stream, None)?;
        }
        let end = self.last_node()?;
        if let Some(GraphRecord { record, end, kernel: Some(kernel) }) = earlier {
            let binding = self.gpu.binding;
            let remove = || binding.with(|_| self.remove_record(linear, kernel, record, end));
            binding.keeping_last_error(remove)?;
        }
        Ok(GraphRecord { record, end, kernel })
    }

    /// Turns `kernel -> record -> empty` into one node, `empty`, that does what `kernel` did.
    fn remove_record(
        &self,
        linear: &Api<LinearTable>,
        kernel: RawHandle,
        record: RawHandle,
        empty: RawHandle,
    ) -> Result<()> {
        self.add_edge(kernel, empty)?;
        // SAFETY: see the module. The parameters point into `kernel`, and are copied before it
        // goes.
        unsafe {
            // Should HIP come to refuse this during a capture, one more record only costs time.
            if call!(linear.destroy_node(record)).is_err() {
                return self.remove_edge(kernel, empty);
            }
            for before in dependencies(linear, kernel)? {
                self.add_edge(before, empty)?;
            }
            let mut parameters = KernelParameters([0; _]);
            call!(linear.get_kernel(kernel, &mut parameters))?;
            call!(linear.set_kernel(empty, &parameters))?;
            call!(linear.destroy_node(kernel))
        }
    }

    /// Whether the stream's next node will come after `wanted` anyway.
    fn follows(&self, linear: &Api<LinearTable>, wanted: RawHandle) -> Result<bool> {
        let (mut queue, mut seen) = (VecDeque::from(self.frontier()?), HashSet::new());
        while let Some(node) = queue.pop_front() {
            if node == wanted {
                return Ok(true);
            }
            if seen.insert(node) {
                queue.extend(dependencies(linear, node)?);
            }
        }
        Ok(false)
    }

    fn api(&self) -> &Api {
        &self.gpu.binding.driver.api
    }

    /// The nodes that the stream's next one will follow.
    fn frontier(&self) -> Result<Vec<RawHandle>> {
        let (api, stream) = (self.api(), self.capture.stream.0);
        let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, null(), 0);
        // SAFETY: see the module; the list stays valid until the next call on the stream.
        unsafe {
            call!(api.capture_info(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut count
            ))?;
            Ok((0..count).map(|index| *nodes.add(index)).collect())
        }
    }

    fn last_node(&self) -> Result<RawHandle> {
        match self.frontier()?[..] {
            [node] => Ok(node),
            _ => Err(Error::usage(
                "another thread used the stream during the call; give each its own",
            )),
        }
    }

    fn update_frontier(&self, node: RawHandle, how: c_uint) -> Result<()> {
        let api = self.api();
        // SAFETY: see the module.
        unsafe { call!(api.update_capture(self.capture.stream.0, &node, 1, how)) }
    }

    fn add_record(&self, event: &Event, after: &[RawHandle]) -> Result<RawHandle> {
        let (api, graph) = (self.api(), self.capture.graph);
        // SAFETY: see the module; the list outlives the call.
        unsafe { get!(api.add_record_node(graph, after.as_ptr(), after.len(), event.handle())) }
    }

    fn add_edge(&self, from: RawHandle, to: RawHandle) -> Result<()> {
        let api = self.api();
        // SAFETY: see the module.
        unsafe { call!(api.add_edges(self.capture.graph, &from, &to, 1)) }
    }

    fn remove_edge(&self, from: RawHandle, to: RawHandle) -> Result<()> {
        let api = self.api();
        // SAFETY: see the module.
        unsafe { call!(api.remove_edges(self.capture.graph, &from, &to, 1)) }
    }
}

fn dependencies(linear: &Api<LinearTable>, node: RawHandle) -> Result<Vec<RawHandle>> {
    let mut count = 0;
    // SAFETY: see the module; the list has room for `count` nodes.
    unsafe {
        call!(linear.dependencies(node, null_mut(), &mut count))?;
        let mut nodes = vec![0; count];
        call!(linear.dependencies(node, nodes.as_mut_ptr(), &mut count))?;
        Ok(nodes)
    }
}
