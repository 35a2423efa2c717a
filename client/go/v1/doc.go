// Package attndv1 holds the messages and the service of attnd.v1.
//
// scripts/generate-stubs wrote it from proto files whose SHA-256 digest is
// 338598d6c3dad475916974c4c19e185bbcd8935a09a7be0a956b0e9d9ed9d91b.
package attndv1
