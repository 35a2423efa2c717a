#include "server/wire/requests.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/attention.pb.h"

namespace attnd {
namespace {

constexpr std::pair<v1::DataType, DType> kWireDTypes[] = {
    {v1::DATA_TYPE_FLOAT32, DType::kFloat32},          {v1::DATA_TYPE_FLOAT16, DType::kFloat16},
    {v1::DATA_TYPE_BFLOAT16, DType::kBFloat16},        {v1::DATA_TYPE_BOOL, DType::kBool},
    {v1::DATA_TYPE_FLOAT8_E4M3FN, DType::kFloat8E4M3}, {v1::DATA_TYPE_INT32, DType::kInt32}};

constexpr std::pair<v1::TensorRole, Role> kWireRoles[] = {
    {v1::TENSOR_ROLE_Q, Role::kQ},
    {v1::TENSOR_ROLE_K, Role::kK},
    {v1::TENSOR_ROLE_V, Role::kV},
    {v1::TENSOR_ROLE_BIAS, Role::kBias},
    {v1::TENSOR_ROLE_MASK, Role::kMask},
    {v1::TENSOR_ROLE_OUT, Role::kOut},
    {v1::TENSOR_ROLE_LSE, Role::kLse},
    {v1::TENSOR_ROLE_DOUT, Role::kDout},
    {v1::TENSOR_ROLE_DQ, Role::kDq},
    {v1::TENSOR_ROLE_DK, Role::kDk},
    {v1::TENSOR_ROLE_DV, Role::kDv},
    {v1::TENSOR_ROLE_DSINKS, Role::kDsinks},
    {v1::TENSOR_ROLE_DLSE, Role::kDlse},
    {v1::TENSOR_ROLE_DBIAS, Role::kDbias},
    {v1::TENSOR_ROLE_KEY_RANGES, Role::kKeyRanges},
    {v1::TENSOR_ROLE_BLOCK_MASK, Role::kBlockMask},
    {v1::TENSOR_ROLE_KEY_INDICES, Role::kKeyIndices}};
static_assert(std::size(kWireRoles) == std::size(kRoles));
static_assert(std::size(kWireDTypes) == std::size(kDTypeTable));

enum class Transport { kUnary, kStream };

using Specs = PerRole<std::optional<TensorSpec>>;

// Returns the request's input tensors. One that the request lacks is null.
PerRole<const v1::Tensor*> InputTensors(const v1::AttendRequest& request) {
  const v1::Backward& backward = request.backward();
  PerRole<const v1::Tensor*> tensors;
  if (request.has_q()) tensors[Role::kQ] = &request.q();
  if (request.has_k()) tensors[Role::kK] = &request.k();
  if (request.has_v()) tensors[Role::kV] = &request.v();
  if (request.has_bias()) tensors[Role::kBias] = &request.bias();
  if (request.has_mask()) tensors[Role::kMask] = &request.mask();
  if (request.has_key_ranges()) tensors[Role::kKeyRanges] = &request.key_ranges();
  if (request.has_block_mask()) tensors[Role::kBlockMask] = &request.block_mask();
  if (request.has_key_indices()) tensors[Role::kKeyIndices] = &request.key_indices();
  if (backward.has_out()) tensors[Role::kOut] = &backward.out();
  if (backward.has_lse()) tensors[Role::kLse] = &backward.lse();
  if (backward.has_dout()) tensors[Role::kDout] = &backward.dout();
  if (backward.has_dlse()) tensors[Role::kDlse] = &backward.dlse();
  return tensors;
}

PerRole<const v1::RegionSlice*> OutputRegions(const v1::AttendRequest& request) {
  const v1::Backward& backward = request.backward();
  PerRole<const v1::RegionSlice*> slices;
  if (request.has_out_region()) slices[Role::kOut] = &request.out_region();
  if (request.has_lse_region()) slices[Role::kLse] = &request.lse_region();
  if (backward.has_dq_region()) slices[Role::kDq] = &backward.dq_region();
  if (backward.has_dk_region()) slices[Role::kDk] = &backward.dk_region();
  if (backward.has_dv_region()) slices[Role::kDv] = &backward.dv_region();
  if (backward.has_dsinks_region()) slices[Role::kDsinks] = &backward.dsinks_region();
  if (backward.has_dbias_region()) slices[Role::kDbias] = &backward.dbias_region();
  return slices;
}

absl::Status AddRegion(const v1::RegionSlice& slice, RegionUse use, Transport transport,
                       ParsedRequest& to) {
  ATTND_RETURN_IF_ERROR(CheckKnown(slice, use.field.c_str()));
  if (transport == Transport::kStream) {
    return absl::InvalidArgumentError(
        use.field + ": got one in a stream, expected regions only in Attend or a batch");
  }
  use.id = slice.region_id();
  use.offset = slice.offset();
  to.regions.push_back(std::move(use));
  return absl::OkStatus();
}

// Adds the pieces to `to` as consecutive chunks, and returns their total size.
int64_t AddPieces(Role role, int64_t offset, std::span<const std::string_view> pieces,
                  std::vector<InputChunk>& to) {
  int64_t bytes = 0;
  for (const std::string_view piece : pieces) {
    to.push_back({role, offset + bytes, piece});
    bytes += std::ssize(piece);
  }
  return bytes;
}

template <typename Repeated>
auto ToVector(const Repeated& values) {
  return std::vector(values.begin(), values.end());
}

absl::StatusOr<TensorSpec> ParseTensor(const v1::Tensor& tensor, Role role) {
  ATTND_RETURN_IF_ERROR(CheckKnown(tensor, Name(role)));
  ATTND_ASSIGN_OR_RETURN(const DType dtype, ParseDataType(tensor.dtype(), Name(role)));
  return TensorSpec{dtype, ToVector(tensor.shape())};
}

absl::StatusOr<AttentionOptions> ParseOptions(const v1::AttentionOptions& options) {
  const v1::Window& window = options.window();
  ATTND_RETURN_IF_ERROR(CheckKnown(options, "options"));
  ATTND_RETURN_IF_ERROR(CheckKnown(window, "options.window"));
  return AttentionOptions{
      .scale = options.has_scale() ? std::optional(options.scale()) : std::nullopt,
      .causal = options.causal(),
      .q_offset = ToVector(options.q_offset()),
      .k_offset = ToVector(options.k_offset()),
      .window_left = window.has_left() ? window.left() : kUnbounded,
      .window_right = window.has_right() ? window.right() : kUnbounded,
      .sink_tokens = options.sink_tokens(),
      .softcap = options.softcap(),
      .alibi_slopes = ToVector(options.alibi_slopes()),
      .sinks = ToVector(options.sinks()),
      .cu_seqlens_q = ToVector(options.cu_seqlens_q()),
      .cu_seqlens_k = ToVector(options.cu_seqlens_k()),
      .dropout = options.dropout(),
      .seed = options.has_seed() ? std::optional(options.seed()) : std::nullopt,
      .first_sequence = options.first_sequence(),
      .first_head = options.first_head(),
      .value_dim = options.value_dim(),
      .q_scale = ToVector(options.q_scale()),
      .k_scale = ToVector(options.k_scale()),
      .v_scale = ToVector(options.v_scale()),
      .block_size = options.block_size() != 0 ? options.block_size() : kDefaultBlockSize,
      .block_offset = options.block_offset()};
}

absl::StatusOr<TensorSpec> TakeRequired(Specs& specs, Role role) {
  if (specs[role]) return *std::move(specs[role]);
  return absl::InvalidArgumentError(absl::StrCat(Name(role), ": got nothing, expected a tensor"));
}

absl::StatusOr<ProblemSpec> TakeProblemSpec(Specs& specs, AttentionOptions options) {
  ProblemSpec spec = {.bias = std::move(specs[Role::kBias]),
                      .mask = std::move(specs[Role::kMask]),
                      .options = std::move(options),
                      .key_ranges = std::move(specs[Role::kKeyRanges]),
                      .block_mask = std::move(specs[Role::kBlockMask]),
                      .key_indices = std::move(specs[Role::kKeyIndices])};
  ATTND_ASSIGN_OR_RETURN(spec.q, TakeRequired(specs, Role::kQ));
  ATTND_ASSIGN_OR_RETURN(spec.k, TakeRequired(specs, Role::kK));
  if (spec.options.value_dim == 0) {
    ATTND_ASSIGN_OR_RETURN(spec.v, TakeRequired(specs, Role::kV));
  } else if (specs[Role::kV]) {
    return absl::InvalidArgumentError("v: got a tensor, expected none with value_dim");
  }
  return spec;
}

absl::StatusOr<Problem> ToProblem(Specs specs, AttentionOptions options) {
  ATTND_ASSIGN_OR_RETURN(ProblemSpec spec, TakeProblemSpec(specs, std::move(options)));
  return Problem::Create(std::move(spec));
}

absl::StatusOr<BackwardProblem> ToBackward(const v1::AttendRequest& request, Specs specs,
                                           AttentionOptions options) {
  const v1::Backward& backward = request.backward();
  ATTND_RETURN_IF_ERROR(CheckKnown(backward, "backward"));
  for (const auto& [present, field] :
       {std::pair(request.has_cache(), "cache"), std::pair(request.has_caches(), "caches"),
        std::pair(request.has_out_region(), "out_region"),
        std::pair(request.has_lse_region(), "lse_region")}) {
    if (!present) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(field, ": got one, expected none in a backward request"));
  }
  if (backward.has_dbias_region() && !backward.bias_gradient()) {
    return absl::InvalidArgumentError("dbias_region: got one, expected none without bias_gradient");
  }
  if (backward.has_dv_region() && options.value_dim != 0) {
    return absl::InvalidArgumentError("dv_region: got one, expected none with value_dim");
  }
  BackwardSpec spec = {.deterministic = !backward.has_deterministic() || backward.deterministic(),
                       .dlse = std::move(specs[Role::kDlse]),
                       .bias_gradient = backward.bias_gradient()};
  ATTND_ASSIGN_OR_RETURN(spec.forward, TakeProblemSpec(specs, std::move(options)));
  ATTND_ASSIGN_OR_RETURN(spec.dout, TakeRequired(specs, Role::kDout));
  ATTND_ASSIGN_OR_RETURN(spec.out, TakeRequired(specs, Role::kOut));
  ATTND_ASSIGN_OR_RETURN(spec.lse, TakeRequired(specs, Role::kLse));
  return BackwardProblem::Create(std::move(spec));
}

absl::StatusOr<StepRequest> ToStep(const v1::AttendRequest& request, Specs specs,
                                   AttentionOptions options) {
  const v1::CacheAccess& cache = request.cache();
  ATTND_RETURN_IF_ERROR(CheckKnown(cache, "cache"));
  if (options.dropout != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "dropout: got ", options.dropout, ", expected 0, since a cache has no backward pass"));
  }
  return StepRequest{
      .cache_id = cache.cache_id(),
      .layer = cache.layer(),
      .position = cache.has_position() ? std::optional(cache.position()) : std::nullopt,
      .append_id = cache.append_id(),
      .sequence = cache.sequence(),
      .q = std::move(specs[Role::kQ]),
      .k = std::move(specs[Role::kK]),
      .v = std::move(specs[Role::kV]),
      .bias = std::move(specs[Role::kBias]),
      .mask = std::move(specs[Role::kMask]),
      .key_ranges = std::move(specs[Role::kKeyRanges]),
      .block_mask = std::move(specs[Role::kBlockMask]),
      .key_indices = std::move(specs[Role::kKeyIndices]),
      .options = std::move(options),
      .uses_layer_window = !request.options().window().has_left()};
}

absl::StatusOr<CacheBatch> ToBatch(const v1::AttendRequest& request, Specs specs,
                                   AttentionOptions options, Transport transport) {
  if (request.has_cache()) {
    return absl::InvalidArgumentError("cache and caches: got both, expected at most one");
  }
  if (transport == Transport::kStream) {
    return absl::InvalidArgumentError(
        "caches: got them in a stream, expected them only in Attend or a batch");
  }
  ATTND_ASSIGN_OR_RETURN(StepRequest whole, ToStep(request, std::move(specs), std::move(options)));
  return CacheBatch::Parse(request.caches(), std::move(whole));
}

absl::StatusOr<Priority> ParsePriority(v1::Priority priority) {
  if (priority == v1::PRIORITY_UNSPECIFIED || priority == v1::PRIORITY_NORMAL) {
    return Priority::kNormal;
  }
  if (priority == v1::PRIORITY_LOW) return Priority::kLow;
  if (priority == v1::PRIORITY_HIGH) return Priority::kHigh;
  return absl::InvalidArgumentError(absl::StrCat("priority: got ", static_cast<int>(priority),
                                                 ", expected PRIORITY_LOW, _NORMAL or _HIGH"));
}

// Finds an input's bytes: in the message, in a region, or in chunks that will follow.
absl::Status AddStorage(const v1::Tensor& tensor, Role role, const TensorSpec& spec,
                        const DataFields& fields, Transport transport, ParsedRequest& to) {
  ATTND_ASSIGN_OR_RETURN(const int64_t size, ByteSize(spec, Name(role)));
  if (tensor.has_region()) {
    RegionUse use = {
        .role = role, .field = absl::StrCat(Name(role), ".region"), .input_bytes = size};
    return AddRegion(tensor.region(), std::move(use), transport, to);
  }
  if (transport == Transport::kStream && !tensor.has_data()) return absl::OkStatus();
  const int64_t got = AddPieces(role, 0, fields.Pieces(tensor.data()), to.data);
  if (got == size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      Name(role), ".data: got ", got, " bytes, expected ", size, " for its dtype and shape",
      transport == Transport::kStream ? ", or no data field where chunks follow" : ""));
}

absl::StatusOr<ParsedRequest> ParseRequest(const v1::AttendRequest& request,
                                           const DataFields& fields, Transport transport) {
  ATTND_RETURN_IF_ERROR(CheckKnown(request, "the request"));
  const Pass pass = request.has_backward() ? Pass::kBackward : Pass::kForward;
  const PerRole<const v1::Tensor*> tensors = InputTensors(request);
  Specs specs;
  for (const Role role : InputsOf(pass)) {
    if (tensors[role] == nullptr) continue;
    ATTND_ASSIGN_OR_RETURN(specs[role], ParseTensor(*tensors[role], role));
  }
  ATTND_ASSIGN_OR_RETURN(AttentionOptions options, ParseOptions(request.options()));
  ParsedRequest parsed;
  if (pass == Pass::kBackward) {
    ATTND_ASSIGN_OR_RETURN(parsed.backward, ToBackward(request, specs, std::move(options)));
  } else if (request.has_caches()) {
    ATTND_ASSIGN_OR_RETURN(parsed.batch, ToBatch(request, specs, std::move(options), transport));
  } else if (request.has_cache()) {
    ATTND_ASSIGN_OR_RETURN(parsed.step, ToStep(request, specs, std::move(options)));
  } else {
    ATTND_ASSIGN_OR_RETURN(parsed.problem, ToProblem(specs, std::move(options)));
  }
  ATTND_ASSIGN_OR_RETURN(parsed.priority, ParsePriority(request.priority()));

  for (const Role role : InputsOf(pass)) {
    const std::optional<TensorSpec>& spec = specs[role];
    if (!spec) continue;
    ATTND_RETURN_IF_ERROR(AddStorage(*tensors[role], role, *spec, fields, transport, parsed));
  }
  const PerRole<const v1::RegionSlice*> slices = OutputRegions(request);
  for (const Role role : OutputsOf(pass)) {
    if (slices[role] == nullptr) continue;
    ATTND_RETURN_IF_ERROR(
        AddRegion(*slices[role], {role, absl::StrCat(Name(role), "_region")}, transport, parsed));
  }
  return parsed;
}

const char* DescribePart(const v1::AttendStreamRequest& message) {
  if (message.has_join()) return "`join`";
  return message.has_header() ? "a header" : message.has_chunk() ? "a chunk" : "an empty message";
}

}  // namespace

absl::Status CheckKnown(const google::protobuf::Message& message, const char* name) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  if (unknown.empty()) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(name, " has a field numbered ",
                                               unknown.field(0).number(),
                                               ", which attnd " ATTND_VERSION " does not know"));
}

absl::StatusOr<DType> ParseDataType(v1::DataType dtype, const char* name) {
  for (const auto& [wire, parsed] : kWireDTypes) {
    if (wire == dtype) return parsed;
  }
  const auto is = [&](Role role) { return name == std::string_view(Name(role)); };
  const char* const expected = is(Role::kMask) || is(Role::kBlockMask) ? "DATA_TYPE_BOOL"
                               : is(Role::kKeyRanges) || is(Role::kKeyIndices)
                                   ? "DATA_TYPE_INT32"
                                   : "DATA_TYPE_FLOAT32, _FLOAT16 or _BFLOAT16";
  return absl::InvalidArgumentError(
      absl::StrCat(name, ".dtype: got ", static_cast<int>(dtype), ", expected ", expected));
}

absl::StatusOr<ParsedRequest> ParseUnaryRequest(const v1::AttendRequest& request,
                                                const DataFields& fields) {
  return ParseRequest(request, fields, Transport::kUnary);
}

absl::StatusOr<ParsedRequest> ParseHeader(const v1::AttendStreamRequest& message,
                                          const DataFields& fields) {
  ATTND_RETURN_IF_ERROR(CheckKnown(message, "the stream's first message"));
  if (message.has_header()) return ParseRequest(message.header(), fields, Transport::kStream);
  return absl::InvalidArgumentError(absl::StrCat("the stream's first message: got ",
                                                 DescribePart(message), ", expected a header"));
}

absl::StatusOr<std::vector<InputChunk>> ParseChunk(const v1::AttendStreamRequest& message,
                                                   Pass pass, const DataFields& fields) {
  ATTND_RETURN_IF_ERROR(CheckKnown(message, "a message after the header"));
  if (!message.has_chunk()) {
    return absl::InvalidArgumentError(absl::StrCat("a message after the header: got ",
                                                   DescribePart(message), ", expected a chunk"));
  }
  if (message.with_lanes()) {
    return absl::InvalidArgumentError("with_lanes: got it with a chunk, expected it with a header");
  }
  const v1::TensorChunk& chunk = message.chunk();
  ATTND_RETURN_IF_ERROR(CheckKnown(chunk, "chunk"));
  for (const Role role : InputsOf(pass)) {
    if (ToProto(role) != chunk.role()) continue;
    ATTND_RETURN_IF_ERROR(CheckRange(absl::StrCat("chunk.offset of ", Name(role)), chunk.offset(),
                                     0, kMaxTensorBytes));
    std::vector<InputChunk> pieces;
    AddPieces(role, chunk.offset(), fields.Pieces(chunk.data()), pieces);
    if (pieces.empty()) pieces.push_back({role, chunk.offset()});
    return pieces;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "chunk.role: got ", static_cast<int>(chunk.role()), ", expected TENSOR_ROLE_Q, _K, _V, _BIAS",
      pass == Pass::kForward ? " or _MASK" : ", _MASK, _OUT, _LSE, _DOUT or _DLSE",
      ", or the role of a sparse pattern"));
}

v1::DataType ToProto(DType dtype) {
  return std::ranges::find(kWireDTypes, dtype, [](const auto& pair) { return pair.second; })->first;
}

v1::TensorRole ToProto(Role role) {
  return std::ranges::find(kWireRoles, role, [](const auto& pair) { return pair.second; })->first;
}

}  // namespace attnd
