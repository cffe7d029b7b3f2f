// Tells a conditional node of a graph whether to run its body.

extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64 handle, u32 value);

struct Operands {
  const int* count;
  u64 is_in_graph, handle;
};

extern "C" __global__ void set_condition(const Operands operands) {
  if (operands.is_in_graph) cudaGraphSetConditional(operands.handle, *operands.count > 0);
}
