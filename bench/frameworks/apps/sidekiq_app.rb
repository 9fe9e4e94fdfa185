# frozen_string_literal: true

# A Sidekiq application. As a program, it is the producer, and takes a timeout.
require 'sidekiq'

# Records a run where no fault can reach it.
class Note
  include Sidekiq::Worker

  def perform(job)
    File.write(ENV.fetch('RUNS_FILE'), "#{job}\n", mode: 'a')
  end
end

def enqueue(job)
  Note.perform_async(job)
  'confirmed'
rescue StandardError => e
  warn e.full_message
  'raised'
end

sentinels = ENV.fetch('SENTINEL_PORTS').split.map { |port| { host: '127.0.0.1', port: Integer(port) } }
options = sentinels.empty? ? {} : { url: "redis://#{ENV.fetch('MASTER_NAME')}", sentinels: sentinels }
Sidekiq.configure_server { |config| config.redis = options }

if $PROGRAM_NAME == __FILE__
  options[:network_timeout] = Integer(ARGV[0]) if ARGV[0]
  Sidekiq.redis = options
  $stdout.sync = true
  $stdin.each_line(chomp: true) do |job|
    start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
    outcome = enqueue(job)
    puts "#{outcome} #{Process.clock_gettime(Process::CLOCK_MONOTONIC) - start}"
  end
end
