// A gRPC client that needs nothing of Baton but its .proto file.
//
//     baton serve
//     npm install @grpc/grpc-js @grpc/proto-loader
//     node examples/grpc_client.js [ADDRESS]

const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const proto = path.join(__dirname, "../protos/baton/v1/inference.proto");
const { Inference } = grpc.loadPackageDefinition(loader.loadSync(proto, { longs: String, enums: String })).baton.v1;
const client = new Inference(process.argv[2] ?? "127.0.0.1:8001", grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.BATON_API_KEY) metadata.set("authorization", `Bearer ${process.env.BATON_API_KEY}`);

async function main() {
  const generate = promisify(client.generate.bind(client));
  const reply = await generate({ text: "The capital of France is", params: { maxTokens: 8, temperature: 0 } }, metadata);
  console.log(reply.choices[0].text, reply.choices[0].finish.reason);

  const messages = [{ role: "user", content: "Name three rivers." }];
  for await (const news of client.chatStream({ messages, params: { maxTokens: 48, temperature: 0 } }, metadata)) {
    for (const choice of news.choices ?? []) process.stdout.write(choice.message.content);
    if (news.usage) console.log(`\n${news.usage.completionTokens} tokens`);
  }
}

main()
  .catch((error) => {
    console.error(error.message);
    process.exitCode = 1;
  })
  .finally(() => client.close());
