// Package attndv1 holds the messages and the service of attnd.v1.
//
// scripts/generate-stubs wrote it from proto files whose SHA-256 digest is
// 8d27c14e87f3f415dce232890c38af68540deab9a7290b6e79d74ec0cb53f28a.
package attndv1
