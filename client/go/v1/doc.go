// Package attndv1 holds the messages and the service of attnd.v1.
//
// scripts/generate-stubs wrote it from proto files whose SHA-256 digest is
// 576fd3ff0f7518b767bea3efa7eacad6203dfb3315b52f04e5502919b317891c.
package attndv1
