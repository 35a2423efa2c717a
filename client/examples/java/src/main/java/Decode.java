import com.google.protobuf.ByteString;
import io.attnd.v1.AttendRequest;
import io.attnd.v1.AttentionServiceGrpc;
import io.attnd.v1.BatchResult;
import io.attnd.v1.BatchStreamRequest;
import io.attnd.v1.BatchStreamResponse;
import io.attnd.v1.CacheAccess;
import io.attnd.v1.CacheInfo;
import io.attnd.v1.CacheSpec;
import io.attnd.v1.DataType;
import io.attnd.v1.OpenCacheRequest;
import io.attnd.v1.ReleaseCacheRequest;
import io.attnd.v1.Tensor;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.StreamObserver;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;

/**
 * Opens a saved float32 context and decodes from it, through lost messages and a busy server.
 *
 * <p>Usage: java Decode HOST:PORT NAME. See docs/guides/write-a-client.md.
 */
public final class Decode {
  private static final int TOKENS = 32;
  private static final int MAX_RETRIES = 10;
  private static final int TIMEOUT_SECONDS = 30; // Of one attempt.
  private static final Metadata.Key<String> PUSHBACK =
      Metadata.Key.of("grpc-retry-pushback-ms", Metadata.ASCII_STRING_MARSHALLER);

  public static void main(String[] args) throws Exception {
    if (args.length != 2) {
      throw new IllegalArgumentException("usage: Decode HOST:PORT NAME");
    }
    try (var cache = new Cache(args[0], args[1])) {
      CacheSpec spec = cache.info.getSpec();
      int layers = spec.getLayersCount();
      System.out.printf("opened %s: %d layers of %d tokens%n", args[1], layers, cache.lengths[0]);

      // This stands in for a model. Each step's q, k and v are made from the last step's output.
      var x = new float[spec.getKvHeads() * spec.getHeadDim()];
      for (int token = 0; token < TOKENS; token++) {
        for (int layer = 0; layer < layers; layer++) {
          for (int i = 0; i < x.length; i++) {
            x[i] += (float) Math.sin(token * i) / 4;
          }
          Tensor t = tensor(x, List.of(1L, 1L, (long) spec.getKvHeads(), (long) spec.getHeadDim()));
          ByteString out = cache.attend(layer, t, t, t).getData();
          out.asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer().get(x);
        }
      }
      System.out.printf(
          "decoded up to %d tokens; the last output starts with %.6f%n", cache.lengths[0], x[0]);
    }
  }

  /** A private fork of a saved context. One thread at a time may use it. */
  private static final class Cache implements AutoCloseable {
    final CacheInfo info;
    final long[] lengths;
    private final ManagedChannel owner;
    private long sequence;
    private StepStream stream; // Null until a step needs it.

    Cache(String address, String name) throws Exception {
      // Each retry has the same key, so it gets the same cache.
      String key = UUID.randomUUID().toString();
      var request = OpenCacheRequest.newBuilder().setName(name).setRequestKey(key).build();
      ManagedChannel channel = connect(address);
      try {
        info = withRetries(() -> unary(channel).openCache(request)).getCache();
      } finally {
        channel.shutdownNow();
      }
      lengths = info.getLengthsList().stream().mapToLong(Long::longValue).toArray();
      // The first address may stand for many replicas. Only one of them has the cache.
      owner = connect(info.getOwnerAddress().isEmpty() ? address : info.getOwnerAddress());
    }

    /**
     * Appends k and v to the layer once, however often it must send them, and returns out. Each
     * step renews the lease. A cache that goes idle needs RenewCaches.
     */
    Tensor attend(int layer, Tensor q, Tensor k, Tensor v) throws Exception {
      sequence++;
      var access =
          CacheAccess.newBuilder()
              .setCacheId(info.getCacheId())
              .setLayer(layer)
              .setPosition(lengths[layer])
              .setAppendId(sequence)
              .setSequence(sequence);
      var step = AttendRequest.newBuilder().setQ(q).setK(k).setV(v).setCache(access).build();
      var response = withRetries(() -> attempt(step)).getResponse();
      lengths[layer] = response.getCache().getLength();
      return response.getOut();
    }

    private BatchResult attempt(AttendRequest step) throws InterruptedException {
      if (stream == null) {
        stream = new StepStream(owner);
      }
      BatchResult result;
      try {
        result = stream.exchange(step);
      } catch (StatusRuntimeException error) {
        stream = null; // The next attempt opens another.
        throw error;
      }
      if (result.getCode() != 0) { // A step that is refused leaves the stream open.
        var trailers = new Metadata();
        trailers.put(PUSHBACK, Integer.toString(result.getRetryDelayMs()));
        throw Status.fromCodeValue(result.getCode())
            .withDescription(result.getMessage())
            .asRuntimeException(trailers);
      }
      return result;
    }

    /** Frees the cache. If that fails, its lease will. */
    @Override
    public void close() {
      try {
        var request = ReleaseCacheRequest.newBuilder().setCacheId(info.getCacheId()).build();
        unary(owner).releaseCache(request);
      } catch (StatusRuntimeException error) {
        System.err.println("release: " + error.getMessage());
      } finally {
        owner.shutdownNow();
      }
    }
  }

  /** A BatchStream that carries one step at a time. It has ended once exchange has thrown. */
  private static final class StepStream implements StreamObserver<BatchStreamResponse> {
    // Each entry returns a result, or throws the stream's failure.
    private final BlockingQueue<Supplier<BatchResult>> replies = new LinkedBlockingQueue<>();
    private final StreamObserver<BatchStreamRequest> requests;

    StepStream(ManagedChannel channel) {
      requests = AttentionServiceGrpc.newStub(channel).batchStream(this);
    }

    BatchResult exchange(AttendRequest step) throws InterruptedException {
      var batch = BatchStreamRequest.newBuilder().addRequests(step);
      requests.onNext(batch.setTimeoutSeconds(TIMEOUT_SECONDS).build());
      var reply = replies.poll(TIMEOUT_SECONDS, TimeUnit.SECONDS);
      if (reply == null) { // The stream has no deadline, so a step that gets no reply ends it.
        var error = Status.CANCELLED.withDescription("no reply in time").asRuntimeException();
        requests.onError(error);
        throw error;
      }
      return reply.get();
    }

    @Override
    public void onNext(BatchStreamResponse reply) {
      replies.add(() -> reply.getResults(0));
    }

    @Override
    public void onError(Throwable error) {
      replies.add(
          () -> {
            throw Status.fromThrowable(error).asRuntimeException(Status.trailersFromThrowable(error));
          });
    }

    @Override
    public void onCompleted() {
      onError(Status.UNAVAILABLE.withDescription("the server ended the stream").asException());
    }
  }

  /** Calls attempt until it succeeds, or until a retry is pointless. */
  private static <T> T withRetries(Callable<T> attempt) throws Exception {
    for (int retries = 0; ; retries++) {
      try {
        return attempt.call();
      } catch (StatusRuntimeException error) {
        String pushback = error.getTrailers() == null ? null : error.getTrailers().get(PUSHBACK);
        long delayMs = pushback == null ? 0 : Long.parseLong(pushback);
        if (retries == MAX_RETRIES || !worthRetrying(error, delayMs)) {
          throw error;
        }
        System.err.println("retrying after: " + error.getMessage());
        long backoffMs = 25L << Math.min(retries, 6);
        Thread.sleep(delayMs + (long) (backoffMs * (1 + Math.random() / 2)));
      }
    }
  }

  private static boolean worthRetrying(StatusRuntimeException error, long delayMs) {
    return switch (error.getStatus().getCode()) {
      case UNAVAILABLE, CANCELLED -> true;
      case RESOURCE_EXHAUSTED -> delayMs > 0;
      // gRPC's versions differ in how they word a reset stream.
      case INTERNAL -> error.getMessage().matches("(?is).*rst.stream.*");
      default -> false;
    };
  }

  private static ManagedChannel connect(String address) {
    // The retries are withRetries's to make.
    return ManagedChannelBuilder.forTarget(address).usePlaintext().disableRetry().build();
  }

  private static AttentionServiceGrpc.AttentionServiceBlockingStub unary(ManagedChannel channel) {
    return AttentionServiceGrpc.newBlockingStub(channel)
        .withDeadlineAfter(TIMEOUT_SECONDS, TimeUnit.SECONDS);
  }

  /** Packs values as the wire has them: row-major and little-endian. */
  private static Tensor tensor(float[] values, List<Long> shape) {
    var data = ByteBuffer.allocate(Float.BYTES * values.length).order(ByteOrder.LITTLE_ENDIAN);
    data.asFloatBuffer().put(values);
    return Tensor.newBuilder()
        .setDtype(DataType.DATA_TYPE_FLOAT32)
        .addAllShape(shape)
        .setData(ByteString.copyFrom(data))
        .build();
  }
}
