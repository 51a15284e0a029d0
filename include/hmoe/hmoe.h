/// @file
/// The C API of libhmoe. docs/c-api.md has its conventions.
///
/// A call or a field that has a namesake in the C++ headers has that one's contract.
#ifndef HMOE_HMOE_H
#define HMOE_HMOE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// @name Status
/// @{

/// What a call returns. The failures are those of `hmoe::errc`.
typedef int32_t hmoe_status;
enum {
  HMOE_SUCCESS,
  HMOE_INVALID_ARGUMENT,
  HMOE_DISAGREEMENT,
  HMOE_OVERFLOW,
  HMOE_OUT_OF_MEMORY,
  HMOE_OUT_OF_ORDER,
  HMOE_TIMEOUT,
  HMOE_BACKEND,
  HMOE_POISONED
};

/// A few words for the status, such as "timeout". Never null.
const char* hmoe_status_name(hmoe_status status);
/// What happened in this thread's latest call that failed, or "". It is valid until the thread's next
/// failure.
const char* hmoe_last_error(void);
/// The backend's own code for that failure, or 0.
int32_t hmoe_last_native_code(void);
/// Gives the number of ranks that seemed lost in that failure, and writes the first `room` of them.
int32_t hmoe_last_suspects(int32_t* ranks, int32_t room);

/// The library's version as one number: 1.2.3 is 10203.
int32_t hmoe_version(void);
enum { HMOE_HAS_MPI = 1, HMOE_HAS_UCX = 2, HMOE_HAS_CUDA = 4, HMOE_HAS_NCCL = 8 };
/// The backends that it was built with, as those bits. The others' calls give `HMOE_INVALID_ARGUMENT`.
uint32_t hmoe_backends(void);

/// @}
/// @name Matrices
/// @{

typedef int32_t hmoe_type;
enum { HMOE_FLOAT32, HMOE_FLOAT16, HMOE_BFLOAT16, HMOE_INT32, HMOE_INT64, HMOE_BYTE };

/// A view of the executor's memory. A vector is one row, and a matrix of all zeros is absent.
typedef struct hmoe_matrix {
  void* data;
  int64_t rows;
  int64_t columns;
  hmoe_type type;
  int64_t stride;  ///< Elements from one row's start to the next; 0 means `columns`.
} hmoe_matrix;

/// The id of a choice that goes nowhere.
enum { HMOE_NO_EXPERT = -1 };

typedef struct hmoe_routing {
  hmoe_matrix ids;             ///< `[tokens, k]`, of int32. A dispatcher takes int64 too.
  hmoe_matrix weights;         ///< `[tokens, k]`, of float32.
  const int32_t* live_tokens;  ///< Optional.
  int64_t max_tokens;          ///< Optional.
} hmoe_routing;

/// @}
/// @name Executors
/// @{

typedef struct hmoe_executor hmoe_executor;

/// `threads` of 0 means 1.
hmoe_status hmoe_executor_create_host(int32_t threads, hmoe_executor** made);
/// On a `cudaStream_t` of the current GPU.
hmoe_status hmoe_executor_create_cuda(void* stream, hmoe_executor** made);
/// Moves later work to another `cudaStream_t`, for everything that was made with the executor.
hmoe_status hmoe_executor_set_stream(hmoe_executor* executor, void* stream);
void hmoe_executor_destroy(hmoe_executor* executor);

/// @}
/// @name Transports
/// Making one is collective, unless it is of callbacks.
/// @{

typedef struct hmoe_transport hmoe_transport;

/// For a setting that hmoe can choose.
enum { HMOE_AUTOMATIC, HMOE_ON, HMOE_OFF };

typedef struct hmoe_transport_options {
  size_t struct_size;
  double timeout;               ///< Of construction, in seconds; 0 means 30.
  int32_t zero_copy;            ///< For UCX: `HMOE_AUTOMATIC`, `HMOE_ON` or `HMOE_OFF`.
  int32_t cuda_aware;           ///< For MPI, likewise.
  int64_t max_multiprocessors;  ///< For NCCL.
  const char* job_name;         ///< For UCX at an address. Optional.
} hmoe_transport_options;

/// Rank 0 listens at `address`, which is "HOST:PORT".
hmoe_status hmoe_transport_create_ucx(const char* address, int32_t rank, int32_t size,
                                      const hmoe_transport_options* options, hmoe_transport** made);
/// Blocks until `all` holds each rank's `bytes` bytes of `mine`, in rank order. It returns 0 if it succeeds.
typedef int32_t (*hmoe_all_gather_function)(void* user, const void* mine, void* all, size_t bytes);
hmoe_status hmoe_transport_create_ucx_by_gather(hmoe_all_gather_function all_gather, void* user, int32_t rank,
                                                int32_t size, const hmoe_transport_options* options,
                                                hmoe_transport** made);
/// `comm` points to an `MPI_Comm`, of the MPI that the library was built with.
hmoe_status hmoe_transport_create_mpi(const void* comm, const hmoe_transport_options* options,
                                      hmoe_transport** made);
/// `comm` is an `ncclComm_t`. The transport has no roll calls.
hmoe_status hmoe_transport_create_nccl(void* comm, const hmoe_transport_options* options,
                                       hmoe_transport** made);
/// NCCL on the current GPU, among the ranks of `other`, which carries the start-up and roll calls.
hmoe_status hmoe_transport_create_nccl_over(hmoe_transport* other, const hmoe_transport_options* options,
                                            hmoe_transport** made);

typedef struct hmoe_message {
  int32_t peer;
  void* data;
  int64_t bytes;
} hmoe_message;

/// It and its lists are valid until the next `start`.
typedef struct hmoe_batch {
  const hmoe_message* sends;
  size_t send_count;
  const hmoe_message* receives;
  size_t receive_count;
  uint64_t tag;
  int32_t open_sizes;
} hmoe_batch;

/// The members of `hmoe::transport_features`, as bits.
enum {
  HMOE_MATCHES_TAGS = 1,
  HMOE_DEVICE_MEMORY = 2,
  HMOE_ANY_THREAD = 4,
  HMOE_SHORT_RECEIVES = 8,
  HMOE_WITHDRAWS_BATCHES = 16
};

/// A transport of your own, by the rules of docs/transports.md. Each function returns 0, or a code of your
/// own that becomes the native code of `HMOE_BACKEND`. `start` and `test` are required.
typedef struct hmoe_transport_callbacks {
  size_t struct_size;
  void* user;  ///< Each function's first argument. It must outlive everything made on the transport.
  int32_t rank;
  int32_t size;
  int32_t (*start)(void* user, const hmoe_batch* batch);
  int32_t (*test)(void* user, int32_t* done);
  /// Sets `*untouched` if the batch's memory will never be touched again.
  int32_t (*abandon)(void* user, int32_t* untouched);
  /// With the next, it gives roll calls.
  int32_t (*notify_one)(void* user, int32_t peer, const void* notice, size_t bytes);
  /// Points `*notice` at the next one, which stays valid until the next call, or leaves it null.
  int32_t (*poll_notice)(void* user, const void** notice, size_t* bytes);
  const char* node_name;  ///< It is copied. Null means the host's name.
  uint64_t features;
  int64_t network_message_bytes;
} hmoe_transport_callbacks;

hmoe_status hmoe_transport_create_callbacks(const hmoe_transport_callbacks* callbacks, hmoe_transport** made);
/// Collective: `hmoe::check_conformance`, in host memory. Do not use the transport afterwards.
hmoe_status hmoe_transport_check(hmoe_transport* transport);
hmoe_status hmoe_transport_rank(const hmoe_transport* transport, int32_t* rank, int32_t* size);
void hmoe_transport_destroy(hmoe_transport* transport);

/// @}
/// @name The all-to-all
/// Sizes are in bytes.
/// @{

enum { HMOE_FLAT = 1, HMOE_LEADER, HMOE_RAIL };

typedef struct hmoe_exchange_options {
  size_t struct_size;
  int32_t algorithm;  ///< `HMOE_AUTOMATIC`, or one of the above.
  int32_t no_windows;
  double timeout;              ///< In seconds; 0 means 30.
  const int32_t* node_labels;  ///< Optional, one for each rank. Ranks with equal labels share a node.
  int64_t network_message_bytes;
} hmoe_exchange_options;

typedef struct hmoe_communicator hmoe_communicator;

hmoe_status hmoe_communicator_create(hmoe_executor* executor, hmoe_transport* transport,
                                     const hmoe_exchange_options* options, hmoe_communicator** made);
/// `send` and `receive` each have `bytes` in all.
hmoe_status hmoe_all_to_all(hmoe_communicator* communicator, const void* send, void* receive, int64_t bytes);
/// Both counts are on the host, and have an element for each rank.
hmoe_status hmoe_all_to_all_v(hmoe_communicator* communicator, const void* send, int64_t send_bytes,
                              const int64_t* send_counts, void* receive, int64_t receive_bytes,
                              int64_t* receive_counts);
hmoe_status hmoe_all_gather(hmoe_communicator* communicator, const void* mine, int64_t my_bytes, void* all,
                            int64_t all_bytes);
hmoe_status hmoe_barrier(hmoe_communicator* communicator);
hmoe_status hmoe_communicator_synchronize(hmoe_communicator* communicator);
void hmoe_communicator_destroy(hmoe_communicator* communicator);

/// @}
/// @name The top-k gate
/// @{

enum { HMOE_SOFTMAX, HMOE_SIGMOID, HMOE_SOFTMAX_OF_TOP_K, HMOE_SQRT_SOFTPLUS };
enum { HMOE_GROUP_MAX, HMOE_GROUP_SUM_TOP2 };

/// `hmoe::gates::top_k`, and the mask of `hmoe::route_options`. Every matrix is optional.
typedef struct hmoe_top_k {
  size_t struct_size;
  int32_t score;
  int32_t renormalize;
  float scale;         ///< 0 means 1.
  int32_t groups;      ///< 0 means 1.
  int32_t top_groups;  ///< 0 means 1.
  int32_t group_score;
  int32_t identity_experts;
  int32_t skip_experts;
  int32_t bias_on_logits;
  hmoe_matrix bias;
  hmoe_matrix mask;
  hmoe_matrix given_ids;
  hmoe_matrix token_ids;
  hmoe_matrix chosen_ids;
  hmoe_matrix expert_scales;
  hmoe_matrix expert_scales_gradient;
  hmoe_matrix identity_weights;
  hmoe_matrix identity_weights_gradient;
} hmoe_top_k;

hmoe_status hmoe_route(hmoe_executor* executor, const hmoe_top_k* gate, const hmoe_matrix* logits,
                       const hmoe_routing* choices);
hmoe_status hmoe_route_backward(hmoe_executor* executor, const hmoe_top_k* gate, const hmoe_matrix* logits,
                                const hmoe_routing* choices, const hmoe_matrix* weights_gradient,
                                const hmoe_matrix* logits_gradient);

/// @}
/// @name Plans, inboxes and split calls
/// Each is made empty, once. A call that succeeds replaces what it holds, so a step allocates nothing.
/// @{

typedef struct hmoe_plan hmoe_plan;
typedef struct hmoe_inbox hmoe_inbox;
typedef struct hmoe_pending hmoe_pending;

typedef int32_t hmoe_format;
enum { HMOE_NO_FORMAT, HMOE_FP8, HMOE_FP8_POW2, HMOE_MXFP8, HMOE_MXFP4, HMOE_NVFP4, HMOE_INT8 };

/// The pointers are valid while the plan is held, and null for what a plan of its kind does not have.
typedef struct hmoe_plan_info {
  size_t struct_size;
  int64_t tokens;
  int64_t inbox_rows;
  int64_t slots;
  const int32_t* local_experts;  ///< `[slots]`, on the host.
  const int32_t* offsets;        ///< `[slots + 1]`, in the executor's memory.
  const int32_t* counts;         ///< `[slots]`, in the executor's memory.
  const int32_t* host_offsets;
  const int32_t* host_counts;
} hmoe_plan_info;

/// The views are valid while the inbox is held, and absent where an inbox of its kind has none.
typedef struct hmoe_inbox_info {
  size_t struct_size;
  const hmoe_plan* plan;  ///< It belongs to the inbox, and changes with it.
  hmoe_matrix rows;       ///< The codes, as bytes, if they are quantised.
  hmoe_matrix scales;
  hmoe_matrix row_scales;
  hmoe_matrix weights;       ///< `[1, rows]`, or `[rows, k]` on the path of tokens.
  hmoe_matrix slots;         ///< `[rows, k]`, on the path of tokens.
  const int32_t* live_rows;  ///< On the path of tokens.
} hmoe_inbox_info;

hmoe_status hmoe_plan_create(hmoe_plan** made);
/// Makes `to` share the plan of `from`, or lets its plan go if `from` is null.
hmoe_status hmoe_plan_assign(hmoe_plan* to, const hmoe_plan* from);
hmoe_status hmoe_plan_describe(const hmoe_plan* plan, hmoe_plan_info* info);
void hmoe_plan_destroy(hmoe_plan* plan);

hmoe_status hmoe_inbox_create(hmoe_inbox** made);
hmoe_status hmoe_inbox_describe(const hmoe_inbox* inbox, hmoe_inbox_info* info);
/// Gives its buffer back to the dispatcher, and lets its plan go.
hmoe_status hmoe_inbox_release(hmoe_inbox* inbox);
void hmoe_inbox_destroy(hmoe_inbox* inbox);

hmoe_status hmoe_pending_create(hmoe_pending** made);
/// Ends a split call. If that call brings rows, they go to `inbox`, which may otherwise be null.
hmoe_status hmoe_wait(hmoe_pending* pending, hmoe_inbox* inbox);
/// It first waits for a call that was not waited for.
void hmoe_pending_destroy(hmoe_pending* pending);

/// @}
/// @name The dispatcher
/// @{

enum { HMOE_SUM_BY_NODE, HMOE_SUM_BY_CHOICE };
enum { HMOE_EXACT_SIZES, HMOE_FIXED_SIZES };
enum { HMOE_WEIGH_OUTPUT, HMOE_WEIGH_INPUT, HMOE_WEIGH_IN_EXPERT };

typedef struct hmoe_dispatcher_options {
  size_t struct_size;
  int64_t experts;
  int64_t top_k;
  int64_t hidden;
  int64_t max_tokens;
  hmoe_type type;  ///< Of the tokens.
  int32_t summation;
  int32_t sizing;
  int32_t weighting;
  int64_t row_alignment;  ///< 0 means 1.
  int64_t rows_per_expert;
  int64_t max_inbox_rows;
  int64_t max_row_bytes;
  int32_t inboxes;  ///< 0 means 3.
  int32_t spare_slots;
  int32_t max_multiprocessors;
  int32_t leave_spare_rows;               ///< The opposite of `zero_spare_rows`.
  const hmoe_exchange_options* exchange;  ///< Optional.
} hmoe_dispatcher_options;

/// What a call may be given beside its rows. A call refuses a field that it has no use for.
typedef struct hmoe_call_options {
  size_t struct_size;
  /// With it the call only begins, and `hmoe_wait` gives the inbox.
  hmoe_pending* split;
  /// For a dispatch or `hmoe_combine_backward`: the rows arrive in this matrix of the caller's.
  hmoe_matrix rows;
  /// For a combine.
  hmoe_matrix addend;
  /// For a dispatch of codes, which are tokens of `HMOE_BYTE`.
  hmoe_matrix scales;
  hmoe_matrix row_scales;
  /// That of a dispatch's codes, or in which it sends other tokens, or in which a combine's sums cross nodes.
  hmoe_format format;
  float largest_magnitude;
  /// For a dispatch with a routing. It is at most `UINT32_MAX`.
  uint64_t tag;
} hmoe_call_options;

typedef struct hmoe_dispatcher hmoe_dispatcher;

/// A null `transport` makes it for one rank.
hmoe_status hmoe_dispatcher_create(hmoe_executor* executor, hmoe_transport* transport,
                                   const hmoe_dispatcher_options* options, hmoe_dispatcher** made);
/// `dispatcher::status`, as a status.
hmoe_status hmoe_dispatcher_status(hmoe_dispatcher* dispatcher);
hmoe_status hmoe_dispatcher_synchronize(hmoe_dispatcher* dispatcher);
void hmoe_dispatcher_destroy(hmoe_dispatcher* dispatcher);

/// The paths that take a routing: C++'s `dispatch`, `dispatch_tokens` and `dispatch_shared`.
typedef int32_t hmoe_path;
enum { HMOE_PATH_DIRECT = 1, HMOE_PATH_TOKENS, HMOE_PATH_SHARED };

hmoe_status hmoe_dispatch(hmoe_dispatcher* dispatcher, hmoe_path path, const hmoe_routing* choices,
                          const hmoe_matrix* tokens, const hmoe_call_options* options, hmoe_inbox* inbox);
/// `dispatcher::plan`.
hmoe_status hmoe_make_plan(hmoe_dispatcher* dispatcher, const hmoe_routing* choices, uint32_t tag,
                           hmoe_plan* plan);
hmoe_status hmoe_dispatch_along(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, const hmoe_matrix* tokens,
                                const hmoe_call_options* options, hmoe_inbox* inbox);
/// On the path of tokens it is `combine_tokens`, whose rows have the weights already applied.
hmoe_status hmoe_combine(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, const hmoe_matrix* rows,
                         const hmoe_matrix* output, const hmoe_call_options* options);
hmoe_status hmoe_lease(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, int64_t width, hmoe_type type,
                       hmoe_inbox* inbox);

/// `rows` and `weights_gradient` are both null, or both given.
hmoe_status hmoe_combine_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                  const hmoe_matrix* output_gradient, const hmoe_matrix* rows,
                                  const hmoe_matrix* weights_gradient, const hmoe_call_options* options,
                                  hmoe_inbox* rows_gradient);
hmoe_status hmoe_dispatch_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                   const hmoe_matrix* rows_gradient, const hmoe_matrix* tokens_gradient,
                                   const hmoe_call_options* options);
/// With `HMOE_WEIGH_INPUT`, `gradient` is that of the inbox's rows. Otherwise it is that of the inbox's
/// weights, and `tokens` is null.
hmoe_status hmoe_weights_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                  const hmoe_matrix* tokens, const hmoe_matrix* gradient,
                                  const hmoe_matrix* weights_gradient);

enum { HMOE_SCALES_BY_BLOCK, HMOE_SCALES_PACKED_BY_BLOCK, HMOE_SCALES_TILED };

hmoe_status hmoe_coded_row_bytes(hmoe_format format, int64_t width, int64_t* bytes);
/// Decodes as many of the inbox's rows as `output` has, from `first_row` on.
hmoe_status hmoe_decode(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                        const hmoe_matrix* output);
hmoe_status hmoe_arranged_bytes(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                                int64_t rows, int32_t layout, int64_t* bytes);
hmoe_status hmoe_arrange_scales(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                                int64_t rows, int32_t layout, void* output, int64_t bytes);

/// @}
/// @name Placement
/// Tables and loads are on the host.
/// @{

typedef struct hmoe_placement hmoe_placement;

typedef struct hmoe_balance_options {
  size_t struct_size;
  int64_t slots;
  int64_t groups;        ///< 0 means 1.
  int64_t min_replicas;  ///< 0 means 1.
  double tolerance;      ///< 0 means 0.02.
  int32_t planned_only;
  int32_t from_scratch;  ///< `balanced_placement`, in place of `rebalanced_placement`.
} hmoe_balance_options;

/// Rank r has `slot_counts[r]` slots. `slot_experts` has the expert of every slot, in rank order.
hmoe_status hmoe_placement_create(int64_t experts, int32_t ranks, const int32_t* slot_counts,
                                  const int32_t* slot_experts, hmoe_placement** made);
/// A copy of the dispatcher's table.
hmoe_status hmoe_placement_create_current(hmoe_dispatcher* dispatcher, hmoe_placement** made);
/// For the dispatcher's nodes, and near its table. `loads` has an element for each of the `experts`.
hmoe_status hmoe_placement_create_balanced(hmoe_dispatcher* dispatcher, const double* loads, int64_t experts,
                                           const hmoe_balance_options* options, hmoe_placement** made);
/// `*slot_experts` is valid while the placement lives.
hmoe_status hmoe_placement_experts_of(const hmoe_placement* placement, int32_t rank,
                                      const int32_t** slot_experts, int64_t* slots);
void hmoe_placement_destroy(hmoe_placement* placement);

hmoe_status hmoe_set_placement(hmoe_dispatcher* dispatcher, const hmoe_placement* placement);
hmoe_status hmoe_move_experts(hmoe_dispatcher* dispatcher, const hmoe_placement* from,
                              const hmoe_matrix* from_rows, const hmoe_placement* to,
                              const hmoe_matrix* to_rows);
hmoe_status hmoe_sum_replicas(hmoe_dispatcher* dispatcher, const hmoe_placement* from,
                              const hmoe_matrix* from_rows, const hmoe_placement* to,
                              const hmoe_matrix* to_rows);

/// @}

#ifdef __cplusplus
}
#endif

#endif
