// Opens a saved float32 context and decodes from it, through lost messages and a busy server.
// Usage: go run ./decode HOST:PORT NAME. See docs/guides/write-a-client.md.
package main

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand"
	"os"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "attnd/v1"
)

const (
	tokens     = 32
	maxRetries = 10
	timeout    = 30 * time.Second // Of one attempt.
)

func main() {
	log.SetFlags(0)
	rand.Seed(time.Now().UnixNano()) // Go 1.19 doesn't, and callers must not retry in step.
	if len(os.Args) != 3 {
		log.Fatal("usage: decode HOST:PORT NAME")
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func run(address, name string) error {
	cache, err := open(address, name)
	if err != nil {
		return fmt.Errorf("open: %w", err)
	}
	defer cache.release()
	spec := cache.info.Spec
	fmt.Printf("opened %s: %d layers of %d tokens\n", name, len(spec.Layers), cache.info.Lengths[0])

	// This stands in for a model. Each step's q, k and v are made from the last step's output.
	x := make([]float32, spec.KvHeads*spec.HeadDim)
	for token := 0; token < tokens; token++ {
		for layer := range spec.Layers {
			for i := range x {
				x[i] += float32(math.Sin(float64(token*i))) / 4
			}
			t := tensor(x, 1, 1, int64(spec.KvHeads), int64(spec.HeadDim))
			out, err := cache.attend(layer, t, t, t)
			if err != nil {
				return fmt.Errorf("token %d, layer %d: %w", token, layer, err)
			}
			for i := range x {
				x[i] = math.Float32frombits(binary.LittleEndian.Uint32(out.GetData()[4*i:]))
			}
		}
	}
	fmt.Printf("decoded up to %d tokens; the last output starts with %.6f\n", cache.info.Lengths[0], x[0])
	return nil
}

// cache is a private fork of a saved context. One goroutine at a time may use it.
type cache struct {
	info     *pb.CacheInfo // attend keeps its Lengths up to date.
	owner    *grpc.ClientConn
	sequence uint64
	stream   pb.AttentionService_BatchStreamClient // Nil until a step needs it.
	cancel   context.CancelFunc                    // Ends the stream.
}

func open(address, name string) (*cache, error) {
	// This works in every gRPC 1.x. From 1.63 on, prefer NewClient and insecure.NewCredentials.
	conn, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	key := make([]byte, 16)
	if _, err := cryptorand.Read(key); err != nil {
		return nil, err
	}
	// Each retry has the same key, so it gets the same cache.
	request := &pb.OpenCacheRequest{Name: name, RequestKey: hex.EncodeToString(key)}
	var reply *pb.OpenCacheResponse
	err = withRetries(func() (_ time.Duration, err error) {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		var trailer metadata.MD
		reply, err = pb.NewAttentionServiceClient(conn).OpenCache(ctx, request, grpc.Trailer(&trailer))
		return pushback(trailer), err
	})
	if err != nil {
		return nil, err
	}
	// The first address may stand for many replicas. Only one of them has the cache.
	if reply.Cache.OwnerAddress != "" {
		address = reply.Cache.OwnerAddress
	}
	owner, err := grpc.Dial(address, grpc.WithInsecure())
	return &cache{info: reply.Cache, owner: owner, cancel: func() {}}, err
}

// attend appends k and v to the layer once, however often it must send them, and returns out.
// Each step renews the lease. A cache that goes idle needs RenewCaches.
func (c *cache) attend(layer int, q, k, v *pb.Tensor) (*pb.Tensor, error) {
	c.sequence++
	position := c.info.Lengths[layer]
	step := &pb.AttendRequest{Q: q, K: k, V: v, Cache: &pb.CacheAccess{
		CacheId: c.info.CacheId, Layer: int32(layer), Position: &position,
		AppendId: c.sequence, Sequence: c.sequence,
	}}
	var result *pb.BatchResult
	err := withRetries(func() (delay time.Duration, err error) {
		if result, delay, err = c.exchange(step); err != nil {
			c.cancel()
			c.stream = nil // The next attempt opens another.
			return delay, err
		}
		// A step that is refused leaves the stream open. The code OK makes a nil error.
		delay = time.Duration(result.RetryDelayMs) * time.Millisecond
		return delay, status.Error(codes.Code(result.Code), result.Message)
	})
	if err != nil {
		return nil, err
	}
	c.info.Lengths[layer] = result.Response.Cache.Length
	return result.Response.Out, nil
}

// exchange sends one step on the stream. If the stream fails, it also returns the retry delay.
func (c *cache) exchange(step *pb.AttendRequest) (_ *pb.BatchResult, _ time.Duration, err error) {
	var ctx context.Context
	if c.stream == nil {
		ctx, c.cancel = context.WithCancel(context.Background())
	}
	// The stream has no deadline. A step that gets no reply ends it, with Canceled.
	defer time.AfterFunc(timeout, c.cancel).Stop()
	if c.stream == nil {
		if c.stream, err = pb.NewAttentionServiceClient(c.owner).BatchStream(ctx); err != nil {
			return nil, 0, err
		}
	}
	batch := &pb.BatchStreamRequest{Requests: []*pb.AttendRequest{step}, TimeoutSeconds: timeout.Seconds()}
	// io.EOF from Send means that the server has ended the call, and Recv tells why.
	if err := c.stream.Send(batch); err != nil && err != io.EOF {
		return nil, 0, err
	}
	reply, err := c.stream.Recv()
	if err == io.EOF {
		return nil, 0, status.Error(codes.Unavailable, "the server ended the stream")
	} else if err != nil {
		return nil, pushback(c.stream.Trailer()), err
	}
	return reply.Results[0], 0, nil
}

// release frees the cache. If that fails, its lease will.
func (c *cache) release() {
	c.cancel()
	defer c.owner.Close()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	request := &pb.ReleaseCacheRequest{CacheId: c.info.CacheId}
	if _, err := pb.NewAttentionServiceClient(c.owner).ReleaseCache(ctx, request); err != nil {
		log.Print("release: ", err)
	}
}

// withRetries calls attempt until it succeeds, or until a retry is pointless. With an error,
// attempt returns the delay that the server asked for, or 0.
func withRetries(attempt func() (time.Duration, error)) error {
	backoff := 25 * time.Millisecond
	for retries := 0; ; retries++ {
		delay, err := attempt()
		if err == nil || retries == maxRetries || !worthRetrying(err, delay) {
			return err
		}
		log.Print("retrying after: ", err)
		time.Sleep(delay + time.Duration(float64(backoff)*(1+rand.Float64()/2)))
		if backoff < time.Second {
			backoff *= 2
		}
	}
}

func worthRetrying(err error, delay time.Duration) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.Canceled:
		return true
	case codes.ResourceExhausted:
		return delay > 0
	case codes.Internal:
		return strings.Contains(err.Error(), "RST_STREAM")
	}
	return false
}

func pushback(trailer metadata.MD) time.Duration {
	milliseconds, _ := strconv.Atoi(strings.Join(trailer.Get("grpc-retry-pushback-ms"), ""))
	return time.Duration(milliseconds) * time.Millisecond
}

// tensor packs values as the wire has them: row-major and little-endian.
func tensor(values []float32, shape ...int64) *pb.Tensor {
	var data []byte
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
	}
	return &pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: shape, Storage: &pb.Tensor_Data{Data: data}}
}
